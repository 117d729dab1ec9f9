"""`kernel.gemm`: matrix products with an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import common_element, expect_rank
from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.fused_region import FusedRegion, FusedRegionDef
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, PartnerOp, ScatterOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.opf.layers import accumulated_element, factor_element, product_shape
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_index, is_tensor, rank
from opfuse.support.elements import Element


@dataclass(frozen=True)
class Part:
    """The products of a `kernel.gemm` that have one output shape, and their share of the epilogue."""

    products: Sequence[BlockArgument]  # their accumulators
    head: int  # the size of the heads that the columns are cut into, or 0
    inputs: Sequence[BlockArgument]  # those read at the point
    results: Sequence[int]
    scattered: Sequence[int]  # which of `results` are written by a kernel.scatter, counted among them
    partner: PartnerOp | None

    @property
    def partner_distance(self) -> int:
        """How many columns lie between a feature and the one that rope pairs it with, or 0 with no rope."""
        return 0 if self.partner is None else self.head // 2 if self.partner.interleaved is None else 1


@dataclass(frozen=True)
class PartSpec:
    """A `Part`, whose values are given as positions among the operands of the launch."""

    b: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scattered: tuple[int, ...]  # counted among `outputs`
    head: int
    partner: int  # the distance


class GemmSpec(KernelSpec, family="gemm"):
    accumulator: Element
    parts: tuple[PartSpec, ...]

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if not self.parts or not all(
            part.b and part.outputs and min(part.head, part.partner) >= 0 for part in self.parts
        ):
            raise VerifyException("expected 'parts', each with a 'b' and 'outputs', and no negative size")
        for part in self.parts:
            expect_tensors("b", (0, *part.b), inputs)
            expect_tensors("inputs", part.inputs, inputs)
            expect_tensors("outputs", [position - len(inputs) for position in part.outputs], outputs)
            expect_tensors("scattered", part.scattered, outputs[: len(part.outputs)])

    def may_alias(self, operand: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> bool:
        return len(self.parts) == 1 and not self.parts[0].partner and operand in self.parts[0].inputs


@irdl_op_definition
class GemmOp(RegionKernel):
    """A matrix product whose epilogue turns each element of the accumulator into the results.

        %y = kernel.gemm %x, %w, %bias : (tensor<4x8xf16>, tensor<8x8xf16>, tensor<8xf16>) -> tensor<4x8xf16>
          epilogue(%product: f16, %bias_1: f16) {
            %0 = opf.add %product, %bias_1 : (f16, f16) -> f16
            kernel.yield %0 : f16
          }

    With several `products`, a B for each follows A. The epilogue combines two products of one shape, unless they are
    `separate`: then each result comes from one product alone, and has its shape. `heads` has a size for each
    product, or 0: the product's columns are cut into heads of that size, which gives its results one more axis.

    A factor that is stored in another form, such as a quantised weight, has a region that yields its element at each
    of its points: `left` for A, and `right`, `right_1` and so on for each B. The region loads from its own inputs. The
    factor's operand is then never read, and gives only its shape and type.
    """

    name = "kernel.gemm"
    a = operand_def(TensorType)
    b = operand_def(TensorType)
    others = var_operand_def(TensorType)
    products = opt_prop_def(IntegerAttr)
    separate = opt_prop_def(UnitAttr)
    heads = opt_prop_def(ArrayAttr)
    left = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_1 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_2 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_3 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    epilogue = FusedRegionDef(ops=(PartnerOp, ScatterOp), given=lambda op: op.product_count)

    @property
    def product_count(self) -> int:
        return 1 if (products := self.products) is None else products.value.data

    @property
    def accumulator(self) -> Element:
        return element(self.epilogue.block.args[0])

    def main_operand_count(self) -> int:
        return 1 + self.product_count

    @property
    def factors(self) -> Sequence[SSAValue]:
        """A, and then each B."""
        return self.operands[: self.main_operand_count()]

    def factor_regions(self) -> list[FusedRegion | None]:
        """Returns the region that computes each of `factors`, or None for one that is read as it is."""
        present = {each.definition.index: each for each in self.fused_regions(before=-1)}
        return [present.get(number) for number in range(self.main_operand_count())]

    @property
    def has_factor_regions(self) -> bool:
        return bool(self.fused_regions(before=-1))

    def b_of(self, product: BlockArgument) -> SSAValue:
        return self.operands[1 + product.index]

    def is_open(self) -> bool:
        """Returns whether every result has an element at the point, so that more work can be fused after them."""
        return self.separate is None and not self.has_factor_regions and not any(map(is_tensor, self.epilogue.yielded))

    def _head_sizes(self) -> list[int]:
        return list(self.option("heads", [0] * self.product_count))

    def parts(self) -> list[Part]:
        """Returns one part for all products or, if they are separate, one for each that has a result."""
        epilogue, heads = self.epilogue, self._head_sizes()
        pointwise = [each for each in epilogue.arguments if not is_tensor(each)]
        if self.separate is None:
            return [self._part(epilogue.given, heads[0], pointwise, range(len(self.results)))]
        sources = epilogue.sources()
        needs = [sources[value] for value in epilogue.yielded]
        if any(len(needed.intersection(epilogue.given)) != 1 for needed in needs):
            raise VerifyException("expected each result to come from exactly one of the separate products")
        parts = []
        for product, head in zip(epilogue.given, heads, strict=True):
            results = [number for number, needed in enumerate(needs) if product in needed]
            inputs = [each for each in pointwise if any(each in needs[number] for number in results)]
            parts += [self._part([product], head, inputs, results)] if results else []
        return parts

    def _part(
        self, products: Sequence[BlockArgument], head: int, inputs: Sequence[BlockArgument], results: Sequence[int]
    ) -> Part:
        yielded = [self.epilogue.yielded[number] for number in results]
        needed, partner = set(yielded), None
        for op in reversed(self.epilogue.block.ops) if head else ():
            if not needed.isdisjoint(op.results):
                needed.update(op.operands)
                partner = partner or (op if isinstance(op, PartnerOp) else None)
        return Part(products, head, inputs, results, [own for own, x in enumerate(yielded) if is_tensor(x)], partner)

    def spec(self, shapes: Shapes) -> GemmSpec:
        parts = (
            PartSpec(
                b=tuple(1 + product.index for product in part.products),
                inputs=tuple(map(self.epilogue.position_of, part.inputs)),
                outputs=tuple(len(self.operands) + number for number in part.results),
                scattered=tuple(part.scattered),
                head=part.head,
                partner=part.partner_distance,
            )
            for part in self.parts()
        )
        return GemmSpec(accumulator=self.accumulator, parts=tuple(parts))

    def _check_products(self, shapes: Shapes) -> None:
        products, count = self.epilogue.given, self.product_count
        if count < 1 or (count > 2 and self.separate is None) or any(map(is_tensor, products)):
            raise VerifyException("expected the epilogue to take one product or two, then each input")
        common_element(products)
        accumulated_element(factor_element(self.factors), products[0])
        self._check_factor_regions()
        self._check_heads()
        if self.separate is None:
            shapes.same(shapes[self.b_of(products[-1])], shapes[self.b], "the second right operand")

    def _check_factor_regions(self) -> None:
        for region in self.fused_regions(before=-1):
            name = region.definition.name
            if region.definition.index > self.product_count:
                raise VerifyException(f"has no factor for its region '{name}'")
            factor = self.factors[region.definition.index]
            if [each.type for each in region.yielded] != [element(factor).type]:
                raise VerifyException(f"expected the region '{name}' to yield one {element(factor)}")
            if not all(is_tensor(each) or is_index(each) for each in region.arguments):
                raise VerifyException(f"expected the region '{name}' to take whole tensors, and to load from them")
            for op in region.block.ops:
                if isinstance(op, IndexOp) and op.option("axis") not in range(rank(factor)):
                    raise VerifyException(f"has no axis {op.option('axis')} for kernel.index in the region '{name}'")

    def _check_heads(self) -> None:
        heads = self._head_sizes()
        are_even = all(isinstance(size, int) and size >= 0 and size % 2 == 0 for size in heads)
        if len(heads) != self.product_count or not are_even:
            raise VerifyException("expected 'heads' to have an even size, or 0, for each product")
        if any(heads) and self.product_count > 1 and self.separate is None:
            raise VerifyException("expected several products to be separate, if any is cut into heads")
        if partners := [op for op in self.epilogue.block.ops if isinstance(op, PartnerOp)]:
            sources = self.epilogue.sources()
            unpaired = {product for product, size in zip(self.epilogue.block.args, heads, strict=False) if size}
            for partner in partners:
                if unpaired.isdisjoint(sources[partner.x]):
                    raise VerifyException("expected each kernel.partner to have a product of its own, cut into heads")
                unpaired -= sources[partner.x]

    def _domain_of(self, part: Part, shapes: Shapes) -> Shape:
        b = self.b_of(part.products[0])
        shape = product_shape(shapes, self.a, b)
        if not part.head:
            return shape
        if rank(b) != 2 or not 2 <= rank(self.a) <= 4:
            raise VerifyException("expected a product that is cut into heads to be of rank 2 to 4, times a matrix")
        shapes.require(shape[-1], "a multiple of", part.head, "the number of columns")
        return (*shape[:-1], shape[-1] // part.head, part.head)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        self._check_products(shapes)
        found: dict[int, Shape] = {}
        for part in self.parts():
            domain = self._domain_of(part, shapes)
            for argument in part.inputs:
                position = self.epilogue.position_of(argument)
                shapes.broadcast_to(shapes[self.operands[position]], domain, f"operand {position}")
            for number in part.results:
                target = self.epilogue.scatter_target(number)
                found[number] = domain if target is None else shapes[target]
                if target is not None:
                    expect_rank(self.a, 2, "'a' of a product that scatters")
                    shapes.same(shapes[target][1:], domain[1:], "a slice of the scatter's tensor")
        return [found[number] for number in range(len(self.results))]
