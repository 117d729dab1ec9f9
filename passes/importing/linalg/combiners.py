"""Finds out what a reduction's body does with its accumulators.

Sums and products are recognised by their ops. An extreme, or its position, can be written with compares and selects in
many ways. Such a body sees only how its operands are ordered, so running it once for each order tells what it is.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, OpResult, SSAValue

from opfuse.dialects.locations import name_of
from opfuse.passes.importing.linalg.arithmetic import comparison
from opfuse.passes.importing.linalg.context import element_of_type
from opfuse.passes.importing.linalg.reductions import KINDS
from opfuse.support.elements import I1, Kind

_ORDERS = ((0, 1), (1, 1), (2, 1))  # of (the new element, the best so far)
_WITH_NAN = ((math.nan, 1), (1, math.nan))
_ORDER_OPS: dict[str, Callable[..., Any]] = {
    "select": lambda holds, a, b: a if holds else b,
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
    **{"maximumf": np.maximum, "minimumf": np.minimum, "maxnumf": np.fmax, "minnumf": np.fmin},
    **{"maxsi": max, "minsi": min},
}


def defining(value: SSAValue) -> tuple[str, Sequence[SSAValue]]:
    """Returns the name, without its dialect, and the operands of the op that defines a value."""
    return (name_of(value.op).partition(".")[2], value.op.operands) if isinstance(value, OpResult) else ("", ())


class Combination(NamedTuple):
    combiner: str  # a key of KINDS
    terms: list[SSAValue]  # what the accumulator is combined with at each step


class Search(NamedTuple):
    best: int  # the result that holds the extreme
    extreme: Combination
    recorded: SSAValue  # what the position becomes at a new extreme
    compares_indices: bool


class Combiners:
    """The part of a body that depends on the accumulators, which are its last arguments."""

    def __init__(self, block: Block, results: int) -> None:
        self._accumulators, self._yielded = block.args[-results:], block.ops.last.operands  # type: ignore[union-attr]
        self._ops: list[Operation] = []
        self._carried: set[SSAValue] = set(self._accumulators)
        for op in block.ops:
            if not self._carried.isdisjoint(op.operands):
                self._carried.update(op.results)
                self._ops.append(op)

    def product(self, number: int) -> Sequence[SSAValue]:
        """Returns the two factors, if a result is `fma(a, b, itself)`."""
        name, operands = defining(self._yielded[number])
        is_sum = name == "fma" and operands[2] is self._accumulators[number]
        return operands[:2] if is_sum and self._carried.isdisjoint(operands[:2]) else ()

    def combination(self, number: int) -> Combination | None:
        return self._chain(number) or self._extreme(number)

    def _chain(self, number: int) -> Combination | None:
        """Recognises one op, applied one or more times."""
        value, name = self._yielded[number], defining(self._yielded[number])[0]
        if name not in KINDS or (name in ("ori", "andi")) != (element_of_type(value.type) is I1):
            return None
        terms: list[SSAValue] = []
        while value is not self._accumulators[number]:
            step, operands = defining(value)
            carried = [each for each in operands if each in self._carried]
            if step != name or len(carried) != 1:
                return None
            terms += (each for each in operands if each is not carried[0])
            value = carried[0]
        return Combination(name, terms)

    def _inputs(self, number: int) -> tuple[list[Operation], set[SSAValue]]:
        """Returns the ops that carry a result from step to step, and the values that they read."""
        ops, needed = [], {self._yielded[number]}
        for op in reversed(self._ops):
            if not needed.isdisjoint(op.results):
                ops.append(op)
                needed = needed - set(op.results) | set(op.operands)
        return ops[::-1], needed

    def _run(self, number: int, given: Mapping[SSAValue, float]) -> float | None:
        """Returns a result after one step, or None if that takes more than ordering the given values."""
        (ops, inputs), values = self._inputs(number), dict(given)
        if inputs != set(given):
            return None
        for op in ops:
            (result,), operands = op.results, [values[each] for each in op.operands]
            name, predicate = defining(result)[0], comparison(result)[0]
            if predicate[-2:] in ("eq", "ne", "lt", "le", "gt", "ge") and (name, predicate[0]) != ("cmpi", "u"):
                is_unordered = any(map(math.isnan, operands))
                values[result] = predicate[0] == "u" if is_unordered else getattr(operator, predicate[-2:])(*operands)
            elif predicate in ("uno", "ord"):
                values[result] = any(map(math.isnan, operands)) == (predicate == "uno")
            elif name in _ORDER_OPS and (name not in ("andi", "ori", "xori") or element_of_type(result.type) is I1):
                values[result] = _ORDER_OPS[name](*operands)
            else:
                return None
        return values[self._yielded[number]]

    def _extreme(self, number: int) -> Combination | None:
        best = self._accumulators[number]
        others = list(self._inputs(number)[1] - {best})
        if len(others) != 1 or others[0] in self._carried or (of := element_of_type(best.type)) is I1:
            return None
        outcomes = tuple(self._run(number, {others[0]: x, best: held}) for x, held in _ORDERS)
        if (kind := {(1, 1, 2): "max", (0, 1, 1): "min"}.get(outcomes)) is None:  # type: ignore[arg-type]
            return None
        if of.kind is not Kind.FLOAT:
            return Combination(f"{kind}si", others)
        takes_nan, keeps_nan = (self._run(number, {others[0]: x, best: held}) != 1 for x, held in _WITH_NAN)
        if takes_nan and not keeps_nan:  # the result would depend on the order of the steps
            return None
        return Combination(f"{kind}{'imumf' if takes_nan else 'numf'}", others)

    def search(self, number: int) -> Search | None:
        """Recognises the position of the first extreme, beside another result that holds the extreme itself."""
        position, inputs = self._accumulators[number], self._inputs(number)[1]
        for best, held in enumerate(self._accumulators):
            extreme = self.combination(best) if held in inputs and held is not position else None
            if extreme is None or len(extreme.terms) != 1:
                continue
            for index in inputs - self._carried - {extreme.terms[0]}:
                later, earlier = (
                    [
                        self._run(number, {extreme.terms[0]: x, held: y, index: at, position: 1}) == at
                        for x, y in _ORDERS
                    ]
                    for at in (2, 0)
                )
                if later == {"max": [False, False, True], "min": [True, False, False]}.get(KINDS[extreme.combiner]):
                    return Search(best, extreme, index, earlier != later)
        return None
