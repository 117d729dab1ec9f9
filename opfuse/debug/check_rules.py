"""Checks a rule on small programs that are generated from its pattern."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import VerifyException

from opfuse.debug.check_each import exact_results, without_nan
from opfuse.debug.extreme_inputs import Arguments, extreme_inputs
from opfuse.debug.instances import Instance
from opfuse.debug.range_check import Baseline, is_float, may_drop_nan, raised_ops
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, make_arguments
from opfuse.rules.driver import Miss, try_rule
from opfuse.rules.syntax import Rule
from opfuse.support.elements import Array, Kind, element_of
from opfuse.support.errors import OpfuseError, quoting
from opfuse.text.module import copy_of, functions, to_text
from opfuse.text.verify import verify

INSTANCES = 150  # programs on which the rule must fire and be right
MAX_ATTEMPTS = 6000  # programs that are generated to find those
_MAX_STEPS = 200  # steps of one hill climb, before the search restarts
_EXTREME_SETS, _EXTREME_SETS_TO_SHRINK = 12, 24  # sets of extreme inputs for each program


@dataclass(frozen=True)
class Verdict:
    """The outcome of checking one rule."""

    instances: int  # the number of programs on which the rule fired
    fault: str | None = None
    counterexample: str | None = None  # as .mlir


@dataclass(frozen=True)
class _Trial:
    """The outcome of trying the rule on one generated program."""

    choices: dict[str, int]
    progress: int  # the number of conditions met, plus 1 if the rule fired; -1 if the program is invalid
    text: str | None = None  # the instance, if the rule fired
    fault: str | None = None
    inputs: str = ""  # the `// input:` comments that show the fault
    in_f64: bool = False  # whether the fault shows in f64, on ordinary inputs


def check_rule(rule: Rule, seed: int = 0, instances: int = INSTANCES) -> Verdict:
    """Searches for programs on which the rule fires, and returns a small counterexample if it is wrong on one."""
    seen: set[str] = set()
    failing: _Trial | None = None
    with quoting(rule.source):
        for trial in islice(_search(rule, Random(seed), seen), MAX_ATTEMPTS):
            if trial.fault and trial.in_f64:
                failing = trial
                break
            if trial.fault and failing is None:  # look a little further: a fault in f64 is easier to understand
                failing, instances = trial, min(instances, len(seen) + 12)
            if trial.text:
                seen.add(trial.text)
            if len(seen) >= instances:
                break
        if failing is None:
            return Verdict(len(seen))
        small = _shrink(rule, failing)
    header = f"// The rule '{rule.name}' is wrong here: {small.fault}"
    return Verdict(len(seen) + failing.in_f64, small.fault, f"{header}\n{small.inputs}{small.text}\n")


def _search(rule: Rule, random: Random, seen: set[str]) -> Iterator[_Trial]:
    """Yields trials by hill climbing: it changes a few choices, and keeps them unless fewer conditions are met.

    Restarts give the most varied programs, so after a match it takes only as many more steps as the match took.
    """
    while True:
        current = _try(rule, {}, random, seen)
        yield current
        steps, limit = 0, _MAX_STEPS if current.progress >= 0 else 0
        while steps < (limit := min(limit, 2 * steps) if current.text else limit):
            steps += 1
            changed = random.sample(list(current.choices), min(random.choice((1, 2, 3)), len(current.choices)))
            kept = {site: number for site, number in current.choices.items() if site not in changed}
            yield (trial := _try(rule, kept, random, seen))
            current = trial if trial.progress >= current.progress else current


def _try(
    rule: Rule, choices: dict[str, int], random: Random, seen: set[str], extreme_sets: int = _EXTREME_SETS
) -> _Trial:
    """Builds a program from the choices, applies the rule, and compares the results unless the program was `seen`."""
    try:
        instance = Instance(rule, choices, random)
    except VerifyException:
        return _Trial(choices, -1)
    module = ModuleOp([instance.function])
    (original,) = functions(copy_of(module))
    outcome = try_rule(rule, instance.root)
    if outcome is None or isinstance(outcome, Miss):
        return _Trial(instance.choices, outcome.conditions_met if outcome else 0)

    text = to_text(original)
    fired = _Trial(instance.choices, len(rule.conditions) + 1, text)
    if text in seen:
        return fired
    seed = zlib.crc32(text.encode())
    ordinary = list(_ordinary_arguments(original, seed))
    try:
        references = [exact_results(original, arguments) for arguments in ordinary]
    except OpfuseError:
        return _Trial(instance.choices, -1)

    def failed(fault: str, arguments: Arguments, in_f64: bool) -> _Trial:
        named = zip(argument_names(original), arguments, strict=True)
        inputs = "".join(f"// input: {name}={_as_json(value)}\n" for name, value in named)
        return replace(fired, fault=fault, inputs=inputs, in_f64=in_f64)

    floats = {at: name for at, name in enumerate(argument_names(original)) if is_float(ordinary[0][at])}
    extreme = (each.arguments for each in islice(extreme_inputs(ordinary[0], floats, seed), extreme_sets))
    drops_nan = may_drop_nan(raised_ops(instance.function) - raised_ops(original))
    arguments: Arguments = ordinary[0]
    try:
        verify(module)
        for arguments, before in zip(ordinary, references, strict=True):
            after = exact_results(instance.function, arguments)
            fault = _mismatch(after, without_nan(before, after) if drops_nan else before, tolerance_of(original))
            if fault and not instance.has_extreme_constant:  # with such a constant, f64 itself may lose the result
                return failed(fault, arguments, in_f64=True)
        for arguments in chain(ordinary, extreme):
            if fault := Baseline(original, arguments).fault_in(instance.function):
                return failed(fault, arguments, in_f64=False)
    except OpfuseError as error:
        return failed(f"it breaks the program: {error.message}", arguments, in_f64=True)
    return fired


def _mismatch(after: list[Array], before: list[Array], tolerance: float) -> str | None:
    """Compares results, ignoring differences far below the inputs' magnitude of 1, which cancellation leaves."""

    def denoised(new: Array, old: Array) -> Array:
        with np.errstate(invalid="ignore"):
            is_comparable = new.dtype.kind == "f" and new.shape == old.shape
            return np.where(abs(new - old) < tolerance / 100, old, new) if is_comparable else new

    return compare(list(map(denoised, after, before)), before, tolerance).mismatch


def _ordinary_arguments(function: func.FuncOp, seed: int) -> Iterator[list[Any]]:
    """Yields normally distributed inputs, then small whole numbers (for ties and zeros), then those with one NaN."""
    generator = np.random.default_rng(seed)

    def varied(array: Array | int, is_small: bool) -> Array | int:
        if isinstance(array, int) or array.dtype == bool:
            return array
        if is_small or array.dtype.kind == "i":
            return np.asarray(generator.integers(-2, 3 if is_small else 8, array.shape)).astype(array.dtype)
        return np.asarray(np.round(generator.standard_normal(array.shape) * 16) / 16).astype(array.dtype)

    shaped = make_arguments(function, {}, seed, default_size=3)
    yield [varied(array, False) for array in shaped]
    whole = [varied(array, True) for array in shaped]
    yield whole
    for number, array in enumerate(whole):
        if not isinstance(array, int) and array.size and element_of(array).kind is Kind.FLOAT:
            poisoned = array.copy()
            poisoned.flat[-1] = np.nan
            yield [*whole[:number], poisoned, *whole[number + 1 :]]


def _as_json(value: Array | int) -> str:
    array = np.asarray(value)
    exact = array.astype(np.float64) if element_of(array).kind is Kind.FLOAT else array
    return json.dumps(exact.tolist(), separators=(",", ":"))


def _shrink(rule: Rule, failing: _Trial) -> _Trial:
    """Sets each choice in turn to its simplest option, if the fault stays and the program does not grow."""
    for _ in range(2):
        for site in list(failing.choices):
            trial = _try(
                rule, failing.choices | {site: 0}, Random(0), set(), 0 if failing.in_f64 else _EXTREME_SETS_TO_SHRINK
            )
            is_small = len(f"{trial.inputs}{trial.text}") <= len(f"{failing.inputs}{failing.text}") + 8
            if trial.fault and trial.in_f64 >= failing.in_f64 and is_small:
                failing = trial
    return failing
