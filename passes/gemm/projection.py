"""A product seen as [..., heads, head size], and the step that adds work on it to its kernel's epilogue."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import StaticShape, element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS, MAX_RESULTS, dependents_between, move_after
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm.through_reshape import can_reshape_operands, reshape_operand
from opfuse.rules.rewrite import Rewrite, is_dead

Compute = Callable[[RegionBuilder, Mapping[SSAValue, SSAValue]], SSAValue]


def product_behind(value: SSAValue) -> SSAValue | None:
    """Returns the result of a kernel.gemm that the value is, or is a reshape of."""
    source = value.owner.x if isinstance(value.owner, opf.ReshapeOp) else value
    return source if isinstance(source.owner, kernel.GemmOp) else None


@dataclass(frozen=True)
class Projection:
    """A kernel.gemm, with the shape that its results would have if a reshape of them were folded into it."""

    op: kernel.GemmOp
    view: SSAValue  # one of its results, or that reshape
    shape: StaticShape
    head: int  # or 0, if the last axis has all the columns

    @staticmethod
    def of(view: SSAValue, axes: int, is_cut: bool = True) -> "Projection | None":
        """Returns the projection whose first `axes - 1` axes are the view's, and whose last has the view's others."""
        if (result := product_behind(view)) is None or rank(view) < axes:
            return None
        op, given = result.owner, static_shape(view)
        assert isinstance(op, kernel.GemmOp)
        if rank(op.b) != 2 or not 2 <= rank(op.a) <= 4 or not 2 <= axes - is_cut <= 4 or 0 in static_shape(result):
            return None
        last = math.prod(size or 0 for size in given[axes - 1 :])
        shape, head = (*given[: axes - 1], last or None), last * is_cut
        if view is result:
            return Projection(op, view, shape, head) if op.option("heads", [0]) == [head] and shape == given else None
        columns = last * (shape[-2] or 0) if is_cut else last
        is_even = columns == static_shape(op.b)[-1] and head % 2 == 0 and op.option("heads", [head]) == [head]
        if not is_even or op.product_count > 1 or not op.is_open():
            return None
        inputs = op.epilogue.pointwise_inputs()
        return Projection(op, view, shape, head) if can_reshape_operands(inputs, static_shape(result), shape) else None

    def count(self, op_class: type[Operation]) -> int:
        """Returns how many ops of that class the epilogue has."""
        return sum(isinstance(inner, op_class) for inner in self.op.epilogue.block.ops)

    def kept(self, root: Operation) -> list[SSAValue]:
        """Returns the kernel's results that are still read once the root is gone."""
        dying = {root}
        for op in reversed(dependents_between(self.op, root)):
            if op.results and all(use.operation in dying for result in op.results for use in result.uses):
                dying.add(op)
        return [result for result in self.op.results if any(use.operation not in dying for use in result.uses)]

    def has_room(self, root: Operation, inputs: int, ops: int) -> bool:
        epilogue = self.op.epilogue
        fits = len(epilogue.arguments) + inputs <= MAX_INPUTS and len(epilogue.block.ops) + ops <= MAX_REGION_OPS
        return fits and self.op.is_open() and len(self.kept(root)) < MAX_RESULTS

    def dependents(self, root: Operation) -> Collection[object]:
        """Returns the kernel, and the ops before the root that need it."""
        return {self.op, *dependents_between(self.op, root)}

    def has_sizes_before(self, dependents: Collection[object]) -> bool:
        """Whether the reshape's sizes are known without the product."""
        sizes = self.view.owner.sizes if isinstance(self.view.owner, opf.ReshapeOp) else ()
        return not any(size.owner in dependents for size in sizes)

    def sizes(self, rewrite: Rewrite) -> Shape:
        """Returns `shape`, with its `?` in terms of the kernel's operands and the reshape's."""
        rewrite.shapes.visit(self.op)
        if isinstance(self.view.owner, opf.ReshapeOp):
            rewrite.shapes.visit(self.view.owner)
        sizes = rewrite.shapes[self.view]
        return (*sizes[: len(self.shape) - 1], self.shape[-1] or sizes[-1])

    def add_result(self, rewrite: Rewrite, type: Attribute, compute: Compute) -> SSAValue:
        """Replaces the kernel by one at the root that has this shape and one more result, and returns that result.

        `compute` builds it in the epilogue, from the element that each of the old results has at the point.
        """
        op, kept, dependents = self.op, self.kept(rewrite.root), dependents_between(self.op, rewrite.root)
        shape, a, is_reshaped = self.sizes(rewrite), op.a, self.view.owner is not op
        rows = len(shape) - 1 - bool(self.head)
        traced = traced_shapes(self.view)[0] if is_reshaped else ()
        if is_reshaped and traced[:rows] != traced_shapes(a)[0][:-1]:
            a = rewrite.reshape(a, (*shape[:rows], rewrite.shapes[a][-1]))
        body, elements = reshaped_epilogue(rewrite, op, static_shape(op.results[0]), shape if is_reshaped else None)
        yielded, types = [elements[result] for result in kept], [self.type_for(result) for result in kept]
        if (added := compute(body, elements)) not in yielded:
            yielded, types = [*yielded, added], [*types, type]
        heads = [self.head] if self.head else None
        grown = body.finish(kernel.GemmOp, yielded, types, None, [a, op.b], op.location, heads=heads)
        for old, new in zip(kept, grown.results, strict=False):
            if is_reshaped:
                _fold_reshapes(rewrite, old, new, traced)
            if old.first_use is not None:
                rewrite.redirect(old, rewrite.reshape(new, rewrite.shapes[old], old.type) if is_reshaped else new)
        move_after(rewrite.root.prev_op or grown, [each for each in dependents if each.parent is not None])
        if is_dead(op):
            rewrite.erase(op)
        return grown.results[yielded.index(added)]

    def type_for(self, value: SSAValue) -> Attribute:
        """Returns the type of a result that has the value's elements."""
        return tensor_type(self.shape, element(value))


def _fold_reshapes(rewrite: Rewrite, old: SSAValue, new: SSAValue, traced: Shape) -> None:
    """Makes the readers of each reshape of `old` read `new`, or one reshape of it, so that the rules still see it."""
    for reshape in [use.operation for use in old.uses if isinstance(use.operation, opf.ReshapeOp)]:
        if reshape.result.type == new.type and traced_shapes(reshape.result)[0] == traced:
            rewrite.redirect(reshape.result, new)
            Rewriter.erase_op(reshape)
        else:
            reshape.operands[0] = new


def reshaped_epilogue(
    rewrite: Rewrite, op: kernel.GemmOp, old: StaticShape, new: Shape | None
) -> tuple[RegionBuilder, dict[SSAValue, SSAValue]]:
    """Copies an epilogue whose points have the shape `old` for points of another shape, if one is given.

    Returns the copy, and what it yields for each of the kernel's results.
    """
    body = RegionBuilder(rewrite)
    products: Sequence[SSAValue] = [body.argument(each.type, each.name_hint) for each in op.epilogue.given]
    pointwise = [value for value, held in op.epilogue.inputs() if not is_tensor(held) and is_tensor(value)]
    known = {x: body.read(reshape_operand(rewrite, x, old, new)) for x in pointwise} if new is not None else {}
    return body, dict(zip(op.results, body.include(op.epilogue, products, known), strict=True))
