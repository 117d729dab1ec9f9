"""Three-valued logic for conditions on numbers that are unknown at compile time, such as a dynamic size."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.shapes import NamedShapes, Shapes
from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import is_index, static_shape

_MAX_PRODUCERS = 64  # how many ops to look through for a proof


@dataclass(frozen=True, eq=False)
class Unknown:
    """An unknown number, or the truth of a comparison with one. A condition whose value is unknown does not hold."""

    tensors: tuple[SSAValue, ...] = ()  # the tensors whose dynamic sizes it depends on
    size: Callable[[Shapes], Dim] | None = None  # computes it, if it is a polynomial in those sizes

    def __bool__(self) -> bool:
        return False


def dynamic_size(tensor: SSAValue, axis: int) -> Unknown:
    return Unknown((tensor,), lambda shapes: shapes[tensor][axis])


def combine(function: Callable[[Any, Any], Any], left: object, right: object) -> Unknown:
    """Returns the result of arithmetic in which at least one operand is unknown."""
    tensors = tuple(tensor for each in (left, right) if isinstance(each, Unknown) for tensor in each.tensors)
    a, b = _size_of(left), _size_of(right)
    if a is None or b is None or function not in (operator.add, operator.sub, operator.mul):
        return Unknown(tensors)
    return Unknown(tensors, lambda shapes: function(Size.of(a(shapes)), b(shapes)))


def compare(relation: Callable[[Any, Any], bool], left: object, right: object) -> bool | Unknown:
    """Returns a comparison's result if shape inference proves that its sides differ by a constant, or else Unknown."""
    difference = combine(operator.sub, left, right)
    if difference.size is not None:
        constant = Size.of(difference.size(_infer_shapes(difference.tensors))).constant
        if constant is not None:
            return relation(constant, 0)
    return Unknown()


def known(value: Any) -> Any:
    """Returns the value with None in place of anything unknown, as predicates and builders expect."""
    if type(value) is list:  # it runs on every argument of every predicate, and this is quicker than isinstance
        return list(map(known, value))
    return None if type(value) is Unknown else value


def _size_of(number: object) -> Callable[[Shapes], Dim] | None:
    if isinstance(number, int):
        return lambda shapes: number
    return number.size if isinstance(number, Unknown) else None


def _infer_shapes(tensors: Sequence[SSAValue]) -> Shapes:
    """Runs the shape rules of the nearest ops that produce the tensors' dynamic sizes."""
    producers: dict[Operation | Block, list[Operation | Block]] = {}
    waiting = deque(tensor.owner for tensor in tensors)
    while waiting and len(producers) < _MAX_PRODUCERS:
        if isinstance(op := waiting.popleft(), Operation) and op not in producers:
            producers[op] = [each.owner for each in op.operands if is_index(each) or None in static_shape(each)]
            waiting += producers[op]
    shapes = NamedShapes()
    for op in TopologicalSorter(producers).static_order():
        if isinstance(op, Operation) and op in producers:
            with suppress(VerifyException):  # sizes that conflict are reported by the call
                shapes.visit(op)
    return shapes
