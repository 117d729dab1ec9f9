"""`kernel.gemm`: matrix products with an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import common_element, expect_kind, expect_positive, expect_rank
from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.factor_spec import FactorSpec
from opfuse.dialects.kernel.fused_region import FusedRegion, FusedRegionDef
from opfuse.dialects.kernel.region_ops import SLOT_AXIS, FoldOp, IndexOp, LoadOp, PartnerOp, ScatterOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.opf.grouped import grouped_shape
from opfuse.dialects.opf.layers import accumulated_element, factor_element, product_shape
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_index, is_tensor, rank
from opfuse.support.elements import F32, F64, Element, Kind

MAX_HEAD_FOLDS = 2  # as a layer norm has
MIN_REORDERED_HEAD = 16  # a shorter one fills no sector of memory


@dataclass(frozen=True)
class Part:
    """The products of a `kernel.gemm` that have one output shape, and their share of the epilogue."""

    products: Sequence[BlockArgument]  # their accumulators
    head: int  # the size of the heads that the columns are cut into, or 0
    inputs: Sequence[BlockArgument]  # those read at the point
    results: Sequence[int]
    scattered: Sequence[int]  # which of `results` are written by a kernel.scatter, counted among them
    partner: PartnerOp | None
    folds: Sequence[FoldOp]  # each after those that it needs

    @property
    def partner_distance(self) -> int:
        """How many columns lie between a feature and the one that rope pairs it with, or 0 with no rope."""
        return 0 if self.partner is None else self.partner.distance.value.data


@dataclass(frozen=True)
class PartSpec:
    """A `Part`, whose values are given as positions among the operands of the launch."""

    b: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scattered: tuple[int, ...]  # counted among `outputs`
    head: int
    partner: int  # the distance
    folds: int = 0
    scatter_axes: tuple[tuple[int, ...], ...] = ()  # the `axes` of each scatter


class GemmSpec(KernelSpec, family="gemm"):
    accumulator: Element
    parts: tuple[PartSpec, ...]
    factors: tuple[FactorSpec, ...] = ()  # those that a region computes
    grouping: tuple[int, ...] = ()  # of a grouped product: the positions of the offsets, and of any gathered rows
    repeats: int = 1
    unsorted_up_to: int = 0  # if not 0, the ids follow the grouping

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if not self.parts or not all(
            part.b and part.outputs and min(part.head, part.partner, part.folds) >= 0 for part in self.parts
        ):
            raise VerifyException("expected 'parts', each with a 'b' and 'outputs', and no negative size")
        expect_tensors("grouping", self.grouping, inputs)
        if self.unsorted_up_to:
            expect_tensors("unsorted_up_to", [max(self.grouping, default=len(inputs)) + 1], inputs)
        if self.repeats < 1 or [rank(inputs[position]) for position in self.grouping] not in ([], [1], [1, 1]):
            raise VerifyException("expected 'grouping' to refer to one list or two, and 'repeats' to be positive")
        for factor in self.factors:
            factor.verify(inputs)
        for part in self.parts:
            expect_tensors("b", (0, *part.b), inputs)
            expect_tensors("inputs", part.inputs, inputs)
            expect_tensors("outputs", [position - len(inputs) for position in part.outputs], outputs)
            expect_tensors("scattered", part.scattered, outputs[: len(part.outputs)])
            if len(part.scatter_axes) != len(part.scattered) or not all(SLOT_AXIS in x for x in part.scatter_axes):
                raise VerifyException(f"expected 'scatter_axes' to have a list with a {SLOT_AXIS} for each scatter")

    def sources_of_first(self) -> tuple[int, ...]:
        return next((factor.inputs for factor in self.factors if factor.operand == 0), (0,))

    def reorders_cheaply(self, operand: int) -> bool:
        return any(part.head >= MIN_REORDERED_HEAD and operand in part.outputs for part in self.parts)

    def may_alias(self, operand: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> bool:
        part, *others = self.parts
        return not (others or part.partner or part.folds) and operand in part.inputs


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
    The epilogue may then read a `kernel.partner`, and before that take sums over the head with `kernel.fold`.

    A factor that is stored in another form, such as a quantised weight, has a region that yields its element at each
    of its points: `left` for A, and `right`, `right_1` and so on for each B. The region loads from its own inputs. The
    factor's operand is then never read, and gives only its shape and type.

    If it is `grouped`, the product is an `opf.grouped_matmul`, and the offsets follow the last B. An input of the
    epilogue that has rank 3 holds a row for each group, and reads as 0 in rows of no group. With `repeats`, a list
    `rows` follows the offsets, and row i of the left factor is `a[rows[i] / repeats]`, or 0 if there is no such row.
    With `unsorted_up_to`, the ids of the `kernel.counting_sort` that made the offsets come next, and name each row's
    group if that sort is skipped.
    """

    name = "kernel.gemm"
    a = operand_def(TensorType)
    b = operand_def(TensorType)
    others = var_operand_def()
    products = opt_prop_def(IntegerAttr)
    separate = opt_prop_def(UnitAttr)
    heads = opt_prop_def(ArrayAttr)
    grouped = opt_prop_def(UnitAttr)
    repeats = opt_prop_def(IntegerAttr)
    unsorted_up_to = opt_prop_def(IntegerAttr)
    left = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_1 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_2 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    right_3 = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    epilogue = FusedRegionDef(ops=(FoldOp, PartnerOp, ScatterOp), given=lambda op: op.product_count)

    @property
    def product_count(self) -> int:
        return 1 if (products := self.products) is None else products.value.data

    @property
    def accumulator(self) -> Element:
        return element(self.epilogue.block.args[0])

    @property
    def sum_element(self) -> Element:
        """The type in which the epilogue's folds add."""
        return F64 if self.accumulator is F64 else F32

    def main_operand_count(self) -> int:
        return self._grouping_positions().stop + (self.unsorted_up_to is not None)

    def _grouping_positions(self) -> range:
        first = 1 + self.product_count
        return range(first, first + (self.grouped is not None) + (self.repeats is not None))

    @property
    def main_operands(self) -> Sequence[SSAValue]:
        return self.operands[: self.main_operand_count()]

    @property
    def grouping(self) -> Sequence[SSAValue]:
        """The offsets of a grouped product, and its `rows` if it has any."""
        return self.operands[1 + self.product_count : self._grouping_positions().stop]

    def grouping_options(self) -> dict[str, Attribute]:
        return {name: self.properties[name] for name in ("grouped", "repeats") if name in self.properties}

    @property
    def factors(self) -> Sequence[SSAValue]:
        """A, and then each B."""
        return self.operands[: 1 + self.product_count]

    def factor_regions(self) -> list[FusedRegion | None]:
        """Returns the region that computes each of `factors`, or None for one that is read as it is."""
        present = {each.definition.index: each for each in self.fused_regions(before=-1)}
        return [present.get(number) for number in range(1 + self.product_count)]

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
        needs = [self._needed_by([value]) for value in epilogue.yielded]
        if any(len(needed.intersection(epilogue.given)) != 1 for needed in needs):
            raise VerifyException("expected each result to come from exactly one of the separate products")
        parts = []
        for product, head in zip(epilogue.given, heads, strict=True):
            results = [number for number, needed in enumerate(needs) if product in needed]
            inputs = [each for each in pointwise if any(each in needs[number] for number in results)]
            parts += [self._part([product], head, inputs, results)] if results else []
        return parts

    def _needed_by(self, values: Sequence[SSAValue]) -> set[SSAValue]:
        """Returns these values of the epilogue, and all that they depend on."""
        needed = set(values)
        for op in reversed(self.epilogue.block.ops):
            if not needed.isdisjoint(op.results):
                needed.update(op.operands)
        return needed

    def _part(
        self, products: Sequence[BlockArgument], head: int, inputs: Sequence[BlockArgument], results: Sequence[int]
    ) -> Part:
        yielded = [self.epilogue.yielded[number] for number in results]
        needed = self._needed_by(yielded) if head else set()
        ops = [op for op in self.epilogue.block.ops if not needed.isdisjoint(op.results)] if head else []
        partner = next((op for op in ops if isinstance(op, PartnerOp)), None)
        scattered = [own for own, x in enumerate(yielded) if is_tensor(x)]
        return Part(products, head, inputs, results, scattered, partner, [op for op in ops if isinstance(op, FoldOp)])

    def _scatter_axes(self, number: int) -> list[int]:
        scatter = self.epilogue.yielded[number].owner
        assert isinstance(scatter, ScatterOp)
        return list(scatter.option("axes"))

    def spec(self, shapes: Shapes) -> GemmSpec:
        parts = (
            PartSpec(
                b=tuple(1 + product.index for product in part.products),
                inputs=tuple(map(self.epilogue.position_of, part.inputs)),
                outputs=tuple(len(self.operands) + number for number in part.results),
                scattered=tuple(part.scattered),
                head=part.head,
                partner=part.partner_distance,
                folds=len(part.folds),
                scatter_axes=tuple(tuple(self._scatter_axes(part.results[own])) for own in part.scattered),
            )
            for part in self.parts()
        )
        factors = (FactorSpec.of(number, region) for number, region in enumerate(self.factor_regions()) if region)
        return GemmSpec(
            accumulator=self.accumulator,
            parts=tuple(parts),
            factors=tuple(factors),
            grouping=tuple(self._grouping_positions()),
            repeats=self.option("repeats", 1),
            unsorted_up_to=self.option("unsorted_up_to", 0),
        )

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
        mixing: dict[SSAValue, list[Operation]] = {}
        for op in self.epilogue.block.ops:
            if isinstance(op, PartnerOp | FoldOp):
                needed = self._needed_by([op.x])
                cut = [pair for pair in zip(self.epilogue.given, heads, strict=True) if pair[1] and pair[0] in needed]
                if len(cut) != 1:
                    raise VerifyException(f"expected each {op.name} to read one product, which is cut into heads")
                self._check_mixing(op, cut[0][1], mixing.setdefault(cut[0][0], []))
                mixing[cut[0][0]].append(op)

    def _check_mixing(self, op: PartnerOp | FoldOp, head: int, earlier: Sequence[Operation]) -> None:
        """Checks an op that reads other features of a head. `earlier` are the same product's before it."""
        if any(isinstance(each, PartnerOp) for each in earlier):
            raise VerifyException("expected a product to have one kernel.partner at most, and no kernel.fold after it")
        if isinstance(op, PartnerOp):
            if not 0 < op.option("distance") <= head // 2:
                raise VerifyException(f"expected a kernel.partner's distance to be from 1 to {head // 2}")
        elif (
            op.option("kind") != "sum"
            or element(op.x).compute is not self.sum_element
            or len(earlier) >= MAX_HEAD_FOLDS
        ):
            raise VerifyException(
                f"expected at most {MAX_HEAD_FOLDS} folds of a head, each a sum in {self.sum_element}"
            )

    def _check_scatter(self, number: int, shape: Shape, domain: Shape, shapes: Shapes) -> None:
        axes, columns = self._scatter_axes(number), range(rank(self.a) - 1, len(domain))
        is_valid = all(isinstance(axis, int) and SLOT_AXIS <= axis < len(domain) for axis in axes)
        if not (is_valid and len(set(axes)) == len(axes) == len(shape) and {SLOT_AXIS, *columns} <= set(axes)):
            raise VerifyException("expected a scatter's 'axes' to be distinct, and to have a -1 and the columns' axes")
        own = [(size, domain[axis]) for size, axis in zip(shape, axes, strict=True) if axis != SLOT_AXIS]
        given, wanted = zip(*own, strict=True)
        shapes.same(given, wanted, "a slice of the scatter's tensor")

    def _grouped_domain(self, part: Part, shapes: Shapes) -> Shape:
        if self.grouped is None or self.separate is not None or part.head:
            raise VerifyException("expected 'repeats' only with 'grouped', and that without 'separate' or 'heads'")
        offsets, *gathered = self.grouping
        rows, columns = grouped_shape(shapes, self.a, self.b, offsets)
        for each in gathered:
            expect_positive(self, "repeats")
            expect_rank(each, 1, "'rows'")
            expect_kind(each, Kind.INTEGER, "'rows'")
            (rows,) = shapes[each]
        return rows, columns

    def _domain_of(self, part: Part, shapes: Shapes) -> Shape:
        if self.grouping:
            return self._grouped_domain(part, shapes)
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
                is_by_group = self.grouping and rank(self.operands[position]) == 3
                whole = (shapes[self.b][0], 1, domain[-1]) if is_by_group else domain
                shapes.broadcast_to(shapes[self.operands[position]], whole, f"operand {position}")
            for number in part.results:
                target = self.epilogue.scatter_target(number)
                found[number] = domain if target is None else shapes[target]
                if target is not None:
                    expect_rank(self.b_of(part.products[0]), 2, "'b' of a product that scatters")
                    if rank(self.a) < 2:
                        raise VerifyException("expected a product that scatters to have rows")
                    self._check_scatter(number, shapes[target], domain, shapes)
        return [found[number] for number in range(len(self.results))]
