"""`kernel.gemm`: matrix products with an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    region_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import common_element, expect_rank
from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.region_ops import (
    PartnerOp,
    ScatterOp,
)
from opfuse.dialects.opf.layers import accumulated_element, product_shape
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import is_tensor, rank
from opfuse.support.elements import Kind


@dataclass(frozen=True)
class Part:
    """Those products of a kernel.gemm that share one domain, and the share of its epilogue that is theirs."""

    products: Sequence[BlockArgument]
    head: int  # 0 for columns that are not cut into heads
    inputs: Sequence[BlockArgument]  # those read at the point
    results: Sequence[int]


@irdl_op_definition
class GemmOp(RegionKernel):
    """A matrix product whose epilogue turns each element into the results.

    With several `products`, more right operands follow b. The epilogue combines two of one shape, unless they are
    `separate`: then each result comes from one product alone, and has its shape. `heads` has a size for each
    product, or 0: its columns are cut into heads of that size, which gives its domain one more axis.
    """

    name = "kernel.gemm"
    REGION_OPS: ClassVar[tuple[type, ...]] = (PartnerOp, ScatterOp)
    a = operand_def(TensorType)
    b = operand_def(TensorType)
    others = var_operand_def(TensorType)
    products = opt_prop_def(IntegerAttr)
    separate = opt_prop_def(UnitAttr)
    heads = opt_prop_def(ArrayAttr)
    epilogue = region_def()

    @property
    def own_arguments(self) -> int:
        return self.option("products", 1)

    @property
    def own_operands(self) -> int:
        return 1 + self.own_arguments

    def operand_for(self, argument: BlockArgument) -> SSAValue:
        """An input, or a product's right operand."""
        return self.operands[1 + argument.index]

    def is_open(self) -> bool:
        """Whether every result has an element at the point, so that more work can follow."""
        return self.separate is None and not any(map(is_tensor, self.yielded))

    def _head_sizes(self) -> list[int]:
        return self.option("heads", [0] * self.own_arguments)

    def parts(self) -> list[Part]:
        products, arguments = self.block.args[: self.own_arguments], self.block.args[self.own_arguments :]
        heads, pointwise = self._head_sizes(), [each for each in arguments if not is_tensor(each)]
        if self.separate is None:
            return [Part(products, heads[0], pointwise, range(len(self.results)))]
        sources = self._sources()
        needs = [sources[value] for value in self.yielded]
        if any(len(needed.intersection(products)) != 1 for needed in needs):
            raise VerifyException("expected each result to come from exactly one of the separate products")
        parts = []
        for product, head in zip(products, heads, strict=True):
            results = [number for number, needed in enumerate(needs) if product in needed]
            inputs = [each for each in pointwise if any(each in needs[number] for number in results)]
            parts += [Part([product], head, inputs, results)] if results else []
        return parts

    def _check_products(self, shapes: Shapes) -> None:
        products, most = self.block.args[: self.own_arguments], 2 if self.separate is None else len(self.block.args)
        if not 1 <= self.own_arguments <= most or any(map(is_tensor, products)):
            raise VerifyException("expected the epilogue to take one product or two, then each input")
        common_element(products)
        accumulated_element(common_element(self.operands[: self.own_operands], Kind.NUMBER), products[0])
        self._check_heads()
        if self.separate is None:
            shapes.same(shapes[self.operands[self.own_arguments]], shapes[self.b], "the second right operand")

    def _check_heads(self) -> None:
        heads = self._head_sizes()
        are_even = all(isinstance(size, int) and size >= 0 and size % 2 == 0 for size in heads)
        if len(heads) != self.own_arguments or not are_even:
            raise VerifyException("expected 'heads' to have an even size, or 0, for each product")
        if any(heads) and self.own_arguments > 1 and self.separate is None:
            raise VerifyException("expected several products to be separate, if any is cut into heads")
        if partners := [op for op in self.block.ops if isinstance(op, PartnerOp)]:
            sources = self._sources()
            unpaired = {product for product, size in zip(self.block.args, heads, strict=False) if size}
            for partner in partners:
                if unpaired.isdisjoint(sources[partner.x]):
                    raise VerifyException("expected each kernel.partner to have a product of its own, cut into heads")
                unpaired -= sources[partner.x]

    def _domain_of(self, part: Part, shapes: Shapes) -> Shape:
        b = self.operand_for(part.products[0])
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
                shapes.broadcast_to(shapes[self.operand_for(argument)], domain, f"operand {1 + argument.index}")
            for number in part.results:
                target = self.scatter_target(number)
                found[number] = domain if target is None else shapes[target]
                if target is not None:
                    expect_rank(self.a, 2, "'a' of a product that scatters")
                    shapes.same(shapes[target][1:], domain[1:], "a slice of the scatter's tensor")
        return [found[number] for number in range(len(self.results))]
