"""Predicates that follow a value's uses, to tell whether a small change to it could be observed."""

import math
from collections.abc import Callable, Iterator

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue, Use

from opfuse.dialects import opf
from opfuse.dialects.kernel.rounding import MOVES_DATA, is_decision
from opfuse.rules.predicates import constant_number, is_float
from opfuse.rules.vocabulary import predicate

# Elementwise ops that give the same result for 0 and -0, and those for which at most the sign of a zero differs.
_IGNORE_ZERO_SIGN = ("abs", "compare", "cos", "erfc", "exp", "log", "relu", "sigmoid")
_PASS_ZERO_SIGN = ("add", "erf", "gelu", "max", "min", "mul", "neg", "select", "silu", "sin", "sqrt", "sub", "tanh")


def _transitive_uses(value: SSAValue, passes_on: Callable[[Use], bool]) -> Iterator[Use]:
    """Yields the value's uses and, where `passes_on` holds for one, those of its op's float results."""
    worklist, seen = [value], {value}
    while worklist:
        for use in worklist.pop().uses:
            yield use
            if passes_on(use):
                results = [each for each in use.operation.results if is_float(each) and each not in seen]
                seen.update(results)
                worklist += results


@predicate
def feeds_decision(x: SSAValue) -> bool:
    """Whether a comparison, an integer cast or a sort depends on how x was rounded. See `rounded_values`."""

    def passes_on(use: Use) -> bool:
        return isinstance(use.operation, (opf.ElementwiseOp, opf.ReduceOp, *MOVES_DATA)) or bool(use.operation.regions)

    return any(is_decision(op) for use in _transitive_uses(x, passes_on) for op in use.operation.walk())


def _ignores_zero_sign(op: Operation) -> bool:
    if isinstance(op, opf.TableOp):
        return op.ROW.name in _IGNORE_ZERO_SIGN
    if isinstance(op, opf.ReduceOp) and op.option("kind") == "sum":  # like a matmul's, its accumulator starts at 0
        return True
    return isinstance(op, opf.MatmulOp | opf.Attention | opf.SoftmaxOp | tensor.DimOp)


def _passes_zero_sign(use: Use) -> bool:
    if isinstance(op := use.operation, opf.TableOp):
        return op.ROW.name in _PASS_ZERO_SIGN or (op.ROW.name == "div" and use.index == 0)
    return isinstance(op, (opf.CastOp, opf.ReduceOp, opf.NormOp, opf.RopeOp, opf.Scan, opf.Ranking, *MOVES_DATA))


@predicate
def acts_as_zero(zero: SSAValue | None, sign: int, result: SSAValue) -> bool:
    """Whether the constant `zero`, if bound, has this sign, or nothing can observe the sign of a zero in `result`.

    x + -0 and x - 0 are x, but x + 0 turns -0 into 0, which a division or the function's caller can tell apart.
    """
    if zero is None or not is_float(zero):
        return True
    if (number := constant_number(zero)) is not None and math.copysign(1, number) == sign:
        return True
    uses = _transitive_uses(result, lambda use: _passes_zero_sign(use) and not _ignores_zero_sign(use.operation))
    return all(_ignores_zero_sign(use.operation) or _passes_zero_sign(use) for use in uses)
