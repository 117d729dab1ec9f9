"""Data movement: views, concatenation, iota, gathers and scatters."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from xdsl.dialects.builtin import ArrayAttr, IndexType, IntegerAttr, StringAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp, common_element, expect_kind, expect_rank, normalize_axes
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, Size, count, maximum, minimum
from opfuse.dialects.values import rank, static_shape
from opfuse.support.elements import Element, Kind

_Size = TypeVar("_Size", bound=Dim)
SCATTER_KINDS = ("sum", "prod", "max", "min")


def with_size(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """Returns `shape` with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class ViewOp(PureOp):
    """An op that only changes strides and an offset, so that it needs no kernel. It is legal at every level."""

    TAKES_FP8: ClassVar[bool] = True

    x = operand_def(TensorType)
    result = result_def(TensorType)


@irdl_op_definition
class ReshapeOp(ViewOp):
    name = "opf.reshape"
    x = operand_def(TensorType)
    sizes = var_operand_def(IndexType)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        total, declared = count(shapes[self.x]), static_shape(self.result)
        if self.sizes or declared.count(None) != 1:
            shape = shapes.with_sizes(self.result, self.sizes)
            shapes.equal(count(shape), total, "the result's number of elements")
            return [shape]
        stated = count(tuple(size for size in declared if size is not None))
        if stated == 0:
            raise VerifyException("expected an index operand for the ?, since another size is 0")
        shapes.require(total, "a multiple of", stated, "the number of elements")
        return [tuple(total // stated if size is None else size for size in declared)]


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Broadcasts to the result's shape: `opf.broadcast %x, %n : (tensor<8xf32>, index) -> tensor<?x8xf32>`."""

    name = "opf.broadcast"
    x = operand_def(TensorType)
    sizes = var_operand_def(IndexType)

    def target_shape(self, source: Sequence[_Size], sizes: Sequence[_Size]) -> tuple[_Size | int, ...]:
        """Returns the result's shape. `sizes` gives either every `?`, or only those that x does not determine."""
        declared = static_shape(self.result)
        added = len(declared) - rank(self.x)
        if added < 0:
            raise VerifyException(f"expected a result of rank {rank(self.x)} or more, got {self.result.type}")
        padded = (1,) * added + static_shape(self.x)
        unknown = [axis for axis, size in enumerate(declared) if size is None]
        free = unknown if len(sizes) == len(unknown) else [axis for axis in unknown if padded[axis] == 1]
        if len(sizes) != len(free):
            raise VerifyException(
                f"expected an index operand for each ? that x does not determine ({len(free)}), got {len(sizes)}"
            )
        given = dict(zip(free, sizes, strict=True))
        return tuple(
            size if size is not None else given[axis] if axis in given else source[axis - added]
            for axis, size in enumerate(declared)
        )

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        shape = self.target_shape(shapes[self.x], shapes.nonnegative(self.sizes))
        shapes.broadcast_to(shapes[self.x], shape, "'x'")
        return [shape]


@irdl_op_definition
class TransposeOp(ViewOp):
    name = "opf.transpose"
    perm = prop_def(ArrayAttr)

    def permutation(self) -> list[int]:
        perm = self.option("perm")
        if len(perm) != rank(self.x):
            raise VerifyException(f"expected 'perm' to list all {rank(self.x)} axes, got {perm}")
        return normalize_axes(perm, rank(self.x))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [tuple(shapes[self.x][axis] for axis in self.permutation())]


@irdl_op_definition
class SliceOp(ViewOp):
    """Python's slice on one axis: `opf.slice %x {axis = 0, start = 1, step = 2} : (tensor<8xf32>) -> tensor<4xf32>`."""

    name = "opf.slice"
    x = operand_def(TensorType)
    bounds = var_operand_def(IndexType)
    axis = prop_def(IntegerAttr)
    start = opt_prop_def(IntegerAttr)
    stop = opt_prop_def(IntegerAttr)
    step = opt_prop_def(IntegerAttr)

    def as_slice(self, bounds: Sequence[int]) -> slice:
        """Returns the Python slice, given the values of the `bounds` operands."""
        start, stop = bounds or (self.option("start"), self.option("stop"))
        return slice(start, stop, self.option("step"))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        if len(self.bounds) not in (0, 2) or (self.bounds and {"start", "stop"} & set(self.properties)):
            raise VerifyException("expected the bounds either as attributes or as two index operands")
        if self.option("step") == 0:
            raise VerifyException("expected a 'step' other than 0")
        _, length = self.start_and_length(shapes)
        return [with_size(shapes[self.x], self.axis_of(self.x), Size.of(length) if self.bounds else length)]

    def start_and_length(self, shapes: Shapes) -> tuple[Dim, Dim]:
        step, size = self.option("step", 1), shapes[self.x][self.axis_of(self.x)]
        first, last = (0, size) if step > 0 else (-1, size - 1)

        def resolve(bound: Dim | None, default: Dim) -> Dim:
            if bound is None:
                return default
            is_negative = minimum(maximum(bound * -1, 0), 1)
            return minimum(maximum(bound + is_negative * size, first), last)

        bounds = [shapes.size(bound) for bound in self.bounds] or [self.option("start"), self.option("stop")]
        start = resolve(bounds[0], first if step > 0 else last)
        stop = resolve(bounds[1], last if step > 0 else first)
        span = stop - start if step > 0 else start - stop
        return start, maximum((span + abs(step) - 1) // abs(step), 0)


@irdl_op_definition
class ConcatOp(PureOp):
    TAKES_FP8: ClassVar[bool] = True

    name = "opf.concat"
    first = operand_def(TensorType)
    others = var_operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr)

    def result_elements(self) -> Sequence[Element]:
        return [common_element(self.operands)]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        axis, shape = self.axis_of(self.first), shapes[self.first]
        for number, other in enumerate(self.others, start=1):
            expect_rank(other, len(shape), subject := f"operand {number}")
            total = shape[axis] + shapes[other][axis]
            shape = shapes.same(with_size(shapes[other], axis, total), with_size(shape, axis, total), subject)
        return [shape]


@irdl_op_definition
class IotaOp(PureOp):
    name = "opf.iota"
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr)

    def result_elements(self) -> Sequence[Element]:
        return [expect_kind(self.result, Kind.NUMBER, "the result")]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        self.axis_of(self.result)
        return [shapes.with_sizes(self.result, self.sizes)]


class IndexedOp(PureOp):
    """An op that indexes one axis of x by `indices`. An index out of range reads 0 and writes nothing."""

    x = operand_def(TensorType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr)

    def result_elements(self) -> Sequence[Element]:
        expect_kind(self.indices, Kind.INTEGER, "'indices'")
        return [common_element([self.x, *self.operands[2:]])]


@irdl_op_definition
class TakeOp(IndexedOp):
    TAKES_FP8: ClassVar[bool] = True

    name = "opf.take"

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [with_size(shapes[self.x], self.axis_of(self.x), *shapes[self.indices])]


@irdl_op_definition
class TakeAlongOp(IndexedOp):
    TAKES_FP8: ClassVar[bool] = True

    name = "opf.take_along"

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        expect_rank(self.indices, rank(self.x), "'indices'")
        return [shapes.broadcast(with_size(shapes[self.x], self.axis_of(self.x), 1), shapes[self.indices])]


@irdl_op_definition
class PutOp(IndexedOp):
    """A scatter: returns x with its slices at the distinct `indices` along `axis` replaced by `updates`."""

    TAKES_FP8: ClassVar[bool] = True

    name = "opf.put"
    x = operand_def(TensorType)
    indices = operand_def(TensorType)
    updates = operand_def(TensorType)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        expect_rank(self.indices, 1, "'indices'")
        slices = with_size(shapes[self.x], self.axis_of(self.x), *shapes[self.indices])
        shapes.same(shapes[self.updates], slices, "'updates'")
        return [shapes[self.x]]


class ScatterReduction(IndexedOp):
    """Combines each update into the element of x whose coordinate along `axis` is the update's index."""

    x = operand_def(TensorType)
    indices = operand_def(TensorType)
    updates = operand_def(TensorType)
    kind = prop_def(StringAttr)

    def result_elements(self) -> Sequence[Element]:
        if self.choice("kind", SCATTER_KINDS) in ("sum", "prod"):
            expect_kind(self.x, Kind.NUMBER, "'x'")
        return super().result_elements()

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        axis = self.axis_of(self.x)
        for name in ("indices", "updates"):
            expect_rank(getattr(self, name), rank(self.x), f"'{name}'")
        updates = shapes[self.updates]
        shapes.same(updates, with_size(shapes[self.x], axis, updates[axis]), "'updates'")
        shapes.broadcast_to(shapes[self.indices], updates, "'indices'")
        return [shapes[self.x]]


@irdl_op_definition
class ScatterReduceOp(ScatterReduction):
    name = "opf.scatter_reduce"
