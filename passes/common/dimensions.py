"""Expresses dynamic sizes in terms of the function's arguments, so that they do not block fusion."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xdsl.dialects import func, tensor
from xdsl.ir import Operation, SSAValue

from opfuse.dialects.shapes import NamedShapes, Shapes
from opfuse.dialects.sizes import Shape, Size, Symbol
from opfuse.dialects.values import rank, static_shape, stretches
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import predicate


def resolve_dimensions(function: func.FuncOp) -> bool:
    """Rewrites each tensor.dim in terms of the arguments' sizes, and returns whether it changed any.

    Otherwise asking for a value's size would count as a use of the value.
    """
    asks = [op for op in function.body.block.ops if isinstance(op, tensor.DimOp)]
    shapes = Shapes.of_function(function) if asks else Shapes()
    changed = False
    for ask in asks:
        size = shapes.size(ask.result)
        if size == Size.of(Symbol(ask.source, shapes.size(ask.index).constant)):
            continue
        rewrite = Rewrite(ask)
        rewrite.replace(ask, [rewrite.index(size)])
        changed = True
    return changed


_traced: ContextVar[tuple[Shapes, set[Operation]] | None] = ContextVar("traced", default=None)


@contextmanager
def remembering_shapes() -> Iterator[None]:
    """Caches the results of `trace_sizes` inside the `with` block, so that it visits each op once."""
    token = _traced.set((NamedShapes(), set()))
    try:
        yield
    finally:
        _traced.reset(token)


def trace_sizes(*values: SSAValue) -> Shapes:
    """Returns the inferred shapes of these values and their producers, in terms of the function's arguments."""
    shapes, visited = _traced.get() or (NamedShapes(), set())
    waiting = [value.owner for value in values]
    while waiting:
        if not isinstance(op := waiting[-1], Operation) or op in visited:
            waiting.pop()
        elif earlier := [
            each.owner for each in op.operands if isinstance(each.owner, Operation) and each.owner not in visited
        ]:
            waiting += earlier
        else:
            shapes.visit(op)
            visited.add(op)
    return shapes


def traced_shapes(*values: SSAValue) -> list[Shape]:
    """Returns the values' shapes in terms of the function's arguments, which shows where two `?` are equal."""
    shapes = trace_sizes(*values)
    return [shapes[value] for value in values]


@predicate
def pins_a_one(result: SSAValue, *operands: SSAValue) -> bool:
    """Whether the result's type has a static 1 where an operand has a `?`. Only a static 1 may be broadcast."""
    return any(stretches(static_shape(result)[rank(result) - rank(x) :], static_shape(x)) for x in operands)
