"""Finds a spelled-out logsumexp of attention's scores, which the kernel gives as its second result."""

import math
from collections.abc import Iterable, Iterator

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.base import Op
from opfuse.dialects.values import static_shape
from opfuse.rules.predicates import constant_number, is_float, is_last_axis


def is_row_max(peak: SSAValue, x: SSAValue) -> bool:
    op = peak.owner
    if not isinstance(op, opf.ReduceOp) or op.x is not x or not op.option("keepdims"):
        return False
    return op.option("kind") == "max" and is_last_axis(x, op.option("axes"))


def _results(x: SSAValue, name: str, **options: object) -> Iterator[SSAValue]:
    """Yields the results of the ops of that name and with those attributes that read x."""
    for op in dict.fromkeys(use.operation for use in x.uses):
        if isinstance(op, Op) and op.name == f"opf.{name}" and options.items() <= op.options().items():
            yield op.results[0]


def _or_made_of(values: Iterable[SSAValue], name: str) -> list[SSAValue]:
    return [each for x in values for each in (x, *_results(x, name))]


def logsumexp_of(scores: SSAValue) -> list[SSAValue]:
    """Finds `log(sum(exp(x - m))) + m` along the rows of the scores, for m their maximum, or 0 where that is infinite.

    Returns the values that compute it, with its result last, or none.
    """
    for x in _or_made_of([scores], "cast"):
        peaks = [peak for peak in _results(x, "reduce") if is_row_max(peak, x)]
        for shift in _or_made_of(peaks, "select") if is_float(x) else ():
            paths = [[x, shift]]
            for name, options in (("sub", {}), ("exp", {}), ("reduce", {"kind": "sum"}), ("log", {}), ("add", {})):
                paths = [[*path, y] for path in paths for y in _results(path[-1], name, **options)]
            for path in paths:
                shifted, _, total, logarithm, result = (each.owner for each in path[2:])
                assert isinstance(shifted, Op) and isinstance(total, Op) and isinstance(result, Op)
                restored = result.operands[result.operands[0].owner is logarithm]
                if tuple(shifted.operands) != (x, shift) or not is_last_axis(x, total.option("axes")):
                    continue
                guard, added = _finite_part(shift, x), _finite_part(restored, x)
                if guard and added and static_shape(restored) == static_shape(path[-2]):
                    return [*guard, *added, *path]
    return []


def _finite_part(peak: SSAValue, x: SSAValue) -> list[SSAValue] | None:
    """If the value is each row's maximum, maybe reshaped or with 0 for an infinity, returns the steps to it."""
    op = peak.owner
    if is_row_max(peak, x):
        return [peak]
    if isinstance(op, opf.ReshapeOp) and static_shape(peak) == static_shape(op.x)[:-1]:
        return (steps := _finite_part(op.x, x)) and [*steps, peak]
    if isinstance(op, opf.TABLE_OPS["select"]) and constant_number(op.operands[1]) == 0:
        test = op.operands[0].owner
        if isinstance(test, opf.TABLE_OPS["compare"]) and test.option("predicate") == "eq":
            size = test.operands[0]
            is_test = size in _results(op.operands[2], "abs") and constant_number(test.operands[1]) == math.inf
            return [op.operands[2], size, test.result, peak] if is_test and is_row_max(op.operands[2], x) else None
    return None
