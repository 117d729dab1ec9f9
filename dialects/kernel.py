"""The `kernel` dialect: one op for each kernel, with the elementwise work fused into it as a region.

Nothing here knows of CUDA.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import Block, BlockArgument, Dialect, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsolatedFromAbove, Pure
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op, common_element, expect_rank, normalize_axes
from opfuse.dialects.locations import Origin, origins
from opfuse.dialects.opf.attention import LAYOUTS, Attention
from opfuse.dialects.opf.elementwise import ElementwiseOp
from opfuse.dialects.opf.layers import SEARCHES, accumulated_element, expect_searchable, product_shape
from opfuse.dialects.opf.scans import Ranking, Sampling
from opfuse.dialects.region import (
    ConvertOp,
    FoldOp,
    IndexOp,
    LoadOp,
    PartnerOp,
    RotateOp,
    RunningOp,
    ScatterOp,
    YieldOp,
)
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_index, is_tensor, rank, static_shape
from opfuse.support.elements import Element, Kind


class RegionKernel(Op):
    """A kernel that runs its region at every point of a domain.

    Its operands are its own (a product's factors), then the *inputs*, then any sizes of the domain. The
    region's arguments are the kernel's own (the product), then one for each input: a scalar for an input
    read at the point, with broadcasting; a tensor for one read by `kernel.load`; or an `index`.
    """

    REGION_OPS: ClassVar[tuple[type, ...]] = ()  # beyond the elementwise ops

    outputs = var_result_def(TensorType)
    traits = traits_def(Pure(), IsolatedFromAbove())

    @property
    def own_arguments(self) -> int:
        return 0

    @property
    def own_operands(self) -> int:
        return 0

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.block.last_op is not None
        return self.block.last_op.operands

    def inputs(self) -> Iterator[tuple[SSAValue, BlockArgument]]:
        """Each input, with the region's argument for it."""
        return zip(tuple(self.operands)[self.own_operands :], self.block.args[self.own_arguments :], strict=False)

    def pointwise_inputs(self) -> list[SSAValue]:
        return [value for value, argument in self.inputs() if is_tensor(value) and not is_tensor(argument)]

    def sizes(self) -> Sequence[SSAValue]:
        return self.operands[self.own_operands + len(self.block.args) - self.own_arguments :]

    def scatter_target(self, result: int) -> SSAValue | None:
        """The operand that a scattered result starts from."""
        scatter = self.yielded[result].owner
        if not isinstance(scatter, ScatterOp):
            return None
        return next(value for value, argument in self.inputs() if argument is scatter.tensor)

    def _sources(self) -> defaultdict[SSAValue, set[SSAValue]]:
        """For each value of the region, the arguments and coordinates that it comes from, other than through a fold."""
        sources = defaultdict[SSAValue, set[SSAValue]](set, {argument: {argument} for argument in self.block.args})
        for op in self.block.ops:
            if isinstance(op, IndexOp):
                sources[op.result] = {op.result}
            elif not isinstance(op, FoldOp):
                for result in op.results:
                    sources[result] = {each for operand in op.operands for each in sources[operand]}
        return sources

    def result_elements(self) -> Sequence[Element]:
        self._check_region()
        return [element(value) for value in self.yielded]

    def _check_region(self) -> None:
        if len(self.regions[0].blocks) != 1:
            raise VerifyException("expected a region of one block")
        if not isinstance(self.block.last_op, YieldOp) or not 0 < len(self.yielded) == len(self.results):
            raise VerifyException("expected the region to end in a kernel.yield with a value for each result")
        inputs = len(self.block.args) - self.own_arguments
        if not 0 <= inputs <= len(self.operands) - self.own_operands or not all(map(is_index, self.sizes())):
            raise VerifyException("expected the region to have an argument for each input")
        for value, argument in self.inputs():
            is_whole = argument.type == value.type and (isinstance(self, FreeDomainKernel) or not is_index(value))
            if not is_whole and not (is_tensor(value) and argument.type == element(value).type):
                raise VerifyException(f"cannot pass {value.type} to the region as {argument.type}")
        for op in self.block.ops:
            if not isinstance(op, (ElementwiseOp, ConvertOp, RotateOp, arith.ConstantOp, YieldOp, *self.REGION_OPS)):
                raise VerifyException(f"cannot hold {op.name} in its region")
        for value in self.yielded:
            scatter = value.owner
            if is_tensor(value) and not (isinstance(scatter, ScatterOp) and scatter.tensor.owner is self.block):
                raise VerifyException("expected to yield scalars, or a kernel.scatter into an argument")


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


class FreeDomainKernel(RegionKernel):
    """A kernel whose domain is given as sizes, one for each axis, or else is its inputs' broadcast shape."""

    arguments = var_operand_def()
    body = region_def()

    def domain(self, shapes: Shapes) -> Shape:
        domain = shapes.nonnegative(self.sizes()) or shapes.broadcast(
            *(shapes[value] for value in self.pointwise_inputs())
        )
        for op in self.block.ops:
            if isinstance(op, IndexOp) and op.option("axis") not in range(len(domain)):
                raise VerifyException(f"has no axis {op.option('axis')} for kernel.index")
        return domain

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = self.domain(shapes)
        for value in self.pointwise_inputs():
            shapes.broadcast_to(shapes[value], domain, f"operand {list(self.operands).index(value)}")
        targets = map(self.scatter_target, range(len(self.results)))
        return [domain if target is None else shapes[target] for target in targets]


@irdl_op_definition
class MapOp(FreeDomainKernel):
    """Independent work at every point: elementwise ops, gathers and scatters."""

    name = "kernel.map"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, ScatterOp)


@irdl_op_definition
class ReduceOp(FreeDomainKernel):
    """Work on rows, which run along `axes`. A result has a value for each point, or one for each row."""

    name = "kernel.reduce"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, FoldOp)
    axes = prop_def(ArrayAttr)

    def is_per_row(self, result: int) -> bool:
        shape = static_shape(self.results[result])
        return all(shape[axis] == 1 for axis in normalize_axes(self.option("axes"), len(shape)))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = super().result_shapes(shapes)[0]
        axes = normalize_axes(self.option("axes"), len(domain))
        if any(isinstance(op, FoldOp) and op.option("kind") in SEARCHES for op in self.block.ops):
            expect_searchable(shapes, domain, axes)
        sources, found = self._sources(), []
        for result, value in zip(self.results, self.yielded, strict=True):
            is_per_row = rank(result) == len(domain) and self.is_per_row(result.index)
            folded = set(axes) - self._varying_axes(sources[value], len(domain)) if is_per_row else set()
            found.append(tuple(1 if axis in folded else size for axis, size in enumerate(domain)))
        return found

    def _varying_axes(self, sources: set[SSAValue], rank: int) -> set[int]:
        axes = {each.owner.option("axis") for each in sources if isinstance(each.owner, IndexOp)}
        for value, argument in self.inputs():
            if argument in sources and not is_tensor(argument):
                shape = static_shape(value)
                axes.update(axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1)
        return axes


@irdl_op_definition
class ScanOp(FreeDomainKernel):
    """Work on rows, which run along `axis`, around one running total."""

    name = "kernel.scan"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, RunningOp)
    axis = prop_def(IntegerAttr)
    reverse = opt_prop_def(UnitAttr)

    def running(self) -> RunningOp | None:
        """None once nothing reads the total, which leaves a map."""
        found = [op for op in self.block.ops if isinstance(op, RunningOp)]
        if len(found) > 1:
            raise VerifyException("expected one kernel.running in its region")
        return found[0] if found else None

    def domain(self, shapes: Shapes) -> Shape:
        domain = super().domain(shapes)
        normalize_axes([self.option("axis")], len(domain))
        self.running()
        return domain


@irdl_op_definition
class AttentionOp(Attention):
    name = "kernel.attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    others = var_operand_def(TensorType)
    layout = prop_def(StringAttr)

    def key_layout(self) -> str:
        return self.choice("layout", LAYOUTS)


@irdl_op_definition
class SortOp(Ranking):
    name = "kernel.sort"
    axis = prop_def(IntegerAttr)
    descending = opt_prop_def(UnitAttr)
    k = opt_prop_def(IntegerAttr)


@irdl_op_definition
class SampleOp(Sampling):
    name = "kernel.sample"


def absorbed(op: Operation) -> list[Origin]:
    """The ops whose work a kernel does, in order. One that came from text knows only what its region holds."""
    inner = [each for held in op.regions for each in held.block.ops if not isinstance(each, arith.ConstantOp | YieldOp)]
    own = [] if isinstance(op, FreeDomainKernel) else origins(op)
    return list(dict.fromkeys([*own, *(origin for each in inner for origin in origins(each))]))


KERNEL_OPS = (GemmOp, AttentionOp, ScanOp, SortOp, SampleOp, MapOp, ReduceOp)
POINT_OPS = (IndexOp, ConvertOp, LoadOp, FoldOp, RunningOp, PartnerOp, RotateOp, ScatterOp, YieldOp)
KERNEL = Dialect("kernel", [*KERNEL_OPS, *POINT_OPS])
