"""Checks that a rewrite keeps NaN, infinity, the sign of zero and range, by running programs in their own types.

A result element is binding if the original program gives it both when every op rounds to its type and in f64. The
rewritten program, with every op rounding, must then give it too. So a rewrite may gain range, but not lose it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from opfuse.debug.extreme_inputs import Arguments, float_limits
from opfuse.dialects import kernel, opf
from opfuse.dialects.plugin import PluginOp
from opfuse.dialects.values import element, static_shape, tensor_type
from opfuse.reference.compare import tolerance_of
from opfuse.reference.interpreter import interpret
from opfuse.support.elements import F64, Array, Element, Kind, element_of

_GROSS_ERROR = 1 / 8  # a smaller relative change of a finite value is left to the comparison in f64
_PERTURBATIONS = (1, 2, 1, 4, 1, 2)  # relative changes of the inputs, in units of the program's tolerance
_HUGE_FACTOR = 1e15  # a product of two smaller numbers vanishes beside the lowest f32
_CAN_OVERFLOW = ("opf.exp", "opf.pow", "opf.mul", "opf.div", "opf.cast")


class Baseline:
    """What the original function gives for one set of arguments. Each run is made only once it is needed."""

    def __init__(self, function: func.FuncOp, arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._elements = [element(value) for value in _return_op(function).operands]
        self._rounded = self._accepted = self._run(function, arguments)

    def fault_in(self, rewritten: func.FuncOp) -> str | None:
        """Returns a description of the first binding element that the rewritten function gets wrong, if any."""
        results = self._run(rewritten, self._arguments)
        for number, result in enumerate(results):
            expected = self._rounded[number]
            if result.shape != expected.shape:
                return f"result {number} has shape {list(result.shape)}, expected {list(expected.shape)}"
            if result.tobytes() == self._accepted[number].tobytes():
                continue
            wrong = np.ones(result.shape, bool)
            for suspects in self._suspects(rewritten, number, result):
                if not (wrong := wrong & suspects).any():
                    break
            else:
                at = tuple(int(each) for each in np.argwhere(wrong)[0])
                change = f"result {number} is {_text(result[at])} at {list(at)}, expected {_text(expected[at])}"
                return f"{change}, when each op rounds to its type"
        self._accepted = results
        return None

    def _suspects(self, rewritten: func.FuncOp, number: int, result: Array) -> Iterator[Array]:
        """Yields masks over one result, the cheapest first. An element is wrong if it is true in all of them."""
        expected = self._rounded[number]
        yield self._differs(result, expected)
        yield ~self._differs(self._exact[number], expected) & self._differs(result, self._exact[number])

        gained = raised_ops(rewritten) - raised_ops(self._function)
        if may_drop_nan(gained):
            yield ~np.isnan(expected)
        # A bias of the lowest float hides its key for good, although a score near the largest could outweigh it.
        # And only in a score region does the interpreter let a score overflow, as a kernel's always does.
        has_new_region = gained["mask"] or (gained["score"] and not gained["attention"])
        if has_new_region and (abs(self._floats) > _HUGE_FACTOR).any():
            yield np.isnan(result) & bool(gained["attention"])
        # exp(x) / sum(exp(x)) is NaN only where x is inf, and softmax along the whole row.
        if gained["softmax"]:
            yield ~(np.isnan(result) & np.isnan(expected).any())
        # An epilogue reads a product's accumulator, so a scale may move from an operand to there.
        if any(isinstance(op, opf.MatmulOp) for op in rewritten.body.ops):
            yield self._differs(self._run(_with_wide_products(rewritten), self._arguments)[number], expected)
        # Where the reference itself overflows, as in log(exp(1000)), a rewrite may avoid that.
        if self._exact_run_leaves_range:
            exact = self._run(rewritten, self._arguments, exact=True)[number]
            yield np.isnan(result) | self._differs(result, exact)

        # An element that rounding alone could move as far, by cancellation or at a threshold, proves nothing.
        with np.errstate(all="ignore"):
            change = np.where(np.isfinite(result), abs(result.astype(np.float64) - expected), np.inf)
        for perturbed in self._perturbed:
            other = perturbed[number]
            with np.errstate(all="ignore"):
                is_stable = (other == expected) | (np.isnan(other) & np.isnan(expected))
                is_stable |= abs(other.astype(np.float64) - expected) < change / 4
            yield is_stable

    def _differs(self, result: Array, expected: Array) -> Array:
        """Returns where the values differ in being NaN, infinite or a negative zero, or by a gross error."""
        if result.dtype.kind != "f":
            return np.asarray(result != expected)
        with np.errstate(all="ignore"):
            is_close = abs(result - expected) <= _GROSS_ERROR * abs(expected) + self._noise
        same = np.where(np.isfinite(expected), is_close, (result == expected) | np.isnan(result) & np.isnan(expected))
        if not self._has_sums:
            return np.asarray(~same | (result == 0) & (expected == 0) & (np.signbit(result) != np.signbit(expected)))
        # How the terms of a sum are grouped decides the sign of a zero, and whether it meets inf - inf. So only a NaN
        # that came from the inputs must stay.
        return np.asarray(~(same | np.isnan(expected) & (not np.isnan(self._floats).any())))

    def _run(self, function: func.FuncOp, arguments: Arguments, exact: bool = False) -> list[Array]:
        """Returns the function's results rounded to their types, with floats held as f64."""
        results = interpret(function, arguments, exact=exact)
        with np.errstate(all="ignore"):
            return [_round(np.asarray(result), of) for result, of in zip(results, self._elements, strict=True)]

    @cached_property
    def _exact(self) -> list[Array]:
        return self._run(self._function, self._arguments, exact=True)

    @cached_property
    def _floats(self) -> Array:
        """All the float inputs, and a 1, in one array."""
        arrays = [np.ravel(each).astype(np.float64) for each in self._arguments if is_float(each)]
        return np.concatenate([[1.0], *arrays])

    @cached_property
    def _noise(self) -> float:
        """The absolute error that is allowed: the tolerance at the smallest input's scale, or a few subnormals."""
        sizes = abs(self._floats)
        subnormals = [float_limits(of)[1] * of.tolerance / 2 for of in self._elements if of.kind is Kind.FLOAT]
        return max([tolerance_of(self._function) * float(sizes[sizes > 0].min()), *subnormals])

    @cached_property
    def _has_sums(self) -> bool:
        sums = (opf.MatmulOp, kernel.GemmOp, opf.Attention, opf.CumsumOp, opf.NormOp, PluginOp, kernel.PluginKernelOp)
        folds = (opf.ReduceOp, kernel.FoldOp, kernel.RunningOp)
        return any(
            isinstance(op, sums) or (isinstance(op, folds) and op.option("kind") == "sum")
            for op in self._function.walk()
        )

    @cached_property
    def _perturbed(self) -> list[list[Array]]:
        """The original's results for inputs that are moved up and down by a few rounding errors."""
        runs, tolerance = [], tolerance_of(self._function)
        for seed, size in enumerate(_PERTURBATIONS):
            for sign in (1, -1):
                generator = np.random.default_rng(seed)
                moved = [_perturb(each, sign * size * tolerance, generator) for each in self._arguments]
                runs.append(self._run(self._function, moved, exact=seed % 3 == 2))
        return runs

    @cached_property
    def _exact_run_leaves_range(self) -> bool:
        """Whether an op of the f64 run turns finite operands other than 0 into 0 or infinity."""
        copy = self._function.clone()
        watched = [op for op in copy.body.ops if op.name in _CAN_OVERFLOW and element(op.results[0]).kind is Kind.FLOAT]
        values = [value for op in watched for value in (*op.operands, *op.results)]
        _return_op(copy).operands = values
        arrays = interpret(copy, self._arguments, exact=True)
        in_range = {value: np.isfinite(array) & (array != 0) for value, array in zip(values, arrays, strict=True)}
        return any(_all_of([~in_range[op.results[0]], *map(in_range.__getitem__, op.operands)]).any() for op in watched)


def is_float(argument: Array | int) -> bool:
    return not isinstance(argument, int) and element_of(argument).kind is Kind.FLOAT


def raised_ops(function: func.FuncOp) -> Counter[str]:
    """Counts the ops that treat NaN differently from their spelled-out forms: softmax, attention, and its masks."""
    attentions = [op for op in function.body.ops if isinstance(op, opf.Attention)]
    return Counter(
        softmax=sum(isinstance(op, opf.SoftmaxOp) for op in function.body.ops),
        attention=len(attentions),
        causal=sum(bool(op.option("causal")) for op in attentions),
        window=sum(bool(op.option("window")) for op in attentions),
        score=sum(isinstance(op, kernel.AttentionOp) and bool(op.region_named("score")) for op in attentions),
        mask=sum(map(_mask_conditions, attentions)),
    )


def _mask_conditions(op: opf.Attention) -> int:
    """Counts the conditions that an attention's mask region joins by `and`."""
    region = op.region_named("mask") if isinstance(op, kernel.AttentionOp) else None
    return 0 if region is None else 1 + sum(each.name == "opf.and" for each in region.block.ops)


def may_drop_nan(gained: Counter[str]) -> bool:
    """Whether a rewrite that adds these `raised_ops` may turn a NaN into a number.

    Attention gives zeros for a query that sees no key, and skips the keys that `causal`, `window` or a mask hides.
    """
    return bool(gained["attention"] or gained["causal"] or gained["window"] or gained["mask"])


def _return_op(function: func.FuncOp) -> Operation:
    assert function.body.block.last_op is not None
    return function.body.block.last_op


def _text(number: np.generic) -> str:
    return f"{number:g}" if isinstance(number, float) else str(number)


def _all_of(masks: Sequence[Array]) -> Array:
    return np.asarray(np.all(np.broadcast_arrays(*masks), axis=0))


def _round(result: Array, of: Element) -> Array:
    return result.astype(of.dtype).astype(np.float64) if of.kind is Kind.FLOAT else result


def _perturb(argument: Array | int, amount: float, generator: np.random.Generator) -> Array | int:
    """Returns a float argument with each element made larger or smaller by the relative `amount`, within range."""
    if not is_float(argument):
        return argument
    array = np.asarray(argument)
    with np.errstate(all="ignore"):
        moved = np.asarray(array.astype(np.float64) * (1 + amount * generator.uniform(-1, 1, array.shape)))
        moved = moved.astype(array.dtype)
    return np.where(np.isfinite(moved), moved, array)


def _with_wide_products(function: func.FuncOp) -> func.FuncOp:
    """Returns a copy in which the interpreter does not round the results of float matmuls."""
    copy = function.clone()
    for op in copy.body.ops:
        if isinstance(op, opf.MatmulOp) and element(op.result).kind is Kind.FLOAT:
            Rewriter.replace_value_with_new_type(op.result, tensor_type(static_shape(op.result), F64))
    return copy
