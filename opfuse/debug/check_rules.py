"""Checks a rule on generated instances of its pattern, with no program needed."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import VerifyException

from opfuse.debug.check_each import exact_results
from opfuse.debug.instances import Instance
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, make_arguments
from opfuse.rules.driver import Miss, try_rule
from opfuse.rules.syntax import Rule
from opfuse.support.elements import Array, Kind, element_of
from opfuse.support.errors import OpfuseError, quoting
from opfuse.text.module import copy_of, functions, to_text
from opfuse.text.verify import verify

INSTANCES = 150  # on which the rule must fire, and be right
MAX_ATTEMPTS = 6000
_PATIENCE = 200  # steps of one search, before it starts afresh


@dataclass(frozen=True)
class Verdict:
    instances: int  # on which the rule fired
    fault: str | None = None
    counterexample: str | None = None  # as .mlir


@dataclass(frozen=True)
class _Trial:
    choices: dict[str, int]
    progress: int  # -1 for no valid program, then the conditions met, and one more if the rule fired
    text: str | None = None  # the instance, if the rule fired
    fault: str | None = None
    inputs: str = ""


def check_rule(rule: Rule, seed: int = 0, instances: int = INSTANCES) -> Verdict:
    seen: set[str] = set()
    with quoting(rule.source):
        for trial in islice(_search(rule, Random(seed), seen), MAX_ATTEMPTS):
            if trial.fault:
                small = _shrink(rule, trial)
                header = f"// The rule '{rule.name}' is wrong here: {small.fault}"
                return Verdict(len(seen) + 1, small.fault, f"{header}\n{small.inputs}{small.text}\n")
            if trial.text:
                seen.add(trial.text)
            if len(seen) == instances:
                break
    return Verdict(len(seen))


def _search(rule: Rule, random: Random, seen: set[str]) -> Iterator[_Trial]:
    """Climbs from a random start, changing a few choices at a time unless fewer conditions are then met.

    Fresh starts vary the most, so it stays near a match only for as long as the match took to find.
    """
    while True:
        current = _try(rule, {}, random, seen)
        yield current
        steps, limit = 0, _PATIENCE if current.progress >= 0 else 0
        while steps < (limit := min(limit, 2 * steps) if current.text else limit):
            steps += 1
            changed = random.sample(list(current.choices), min(random.choice((1, 2, 3)), len(current.choices)))
            kept = {site: number for site, number in current.choices.items() if site not in changed}
            yield (trial := _try(rule, kept, random, seen))
            current = trial if trial.progress >= current.progress else current


def _try(rule: Rule, choices: dict[str, int], random: Random, seen: set[str]) -> _Trial:
    try:
        instance = Instance(rule, choices, random)
    except VerifyException:
        return _Trial(choices, -1)
    module = ModuleOp([instance.function])
    (original,) = functions(copy_of(module))
    outcome = try_rule(rule, instance.root)
    if outcome is None or isinstance(outcome, Miss):
        return _Trial(instance.choices, outcome.conditions_met if outcome else 0)

    text, fired = to_text(original), len(rule.conditions) + 1
    for arguments in _argument_sets(original, zlib.crc32(text.encode())) if text not in seen else ():
        try:
            before = exact_results(original, arguments)
        except OpfuseError:
            return _Trial(instance.choices, -1)
        try:
            verify(module)
            fault = _mismatch(exact_results(instance.function, arguments), before, tolerance_of(original))
        except OpfuseError as error:
            fault = f"it breaks the program: {error.message}"
        if fault:
            named = zip(argument_names(original), arguments, strict=True)
            return _Trial(
                instance.choices,
                fired,
                text,
                fault,
                "".join(f"// input: {name}={_spelled(value)}\n" for name, value in named),
            )
    return _Trial(instance.choices, fired, text)


def _mismatch(after: list[Array], before: list[Array], tolerance: float) -> str | None:
    """The inputs are of size 1, so a far smaller difference is noise, even in a result that cancels to 0."""

    def denoised(new: Array, old: Array) -> Array:
        with np.errstate(invalid="ignore"):
            is_comparable = new.dtype.kind == "f" and new.shape == old.shape
            return np.where(abs(new - old) < tolerance / 100, old, new) if is_comparable else new

    return compare(list(map(denoised, after, before)), before, tolerance).mismatch


def _argument_sets(function: func.FuncOp, seed: int) -> Iterator[list[Any]]:
    """Ordinary numbers; then small whole ones, for ties and zeros; then the same with a NaN."""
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


def _spelled(value: Array | int) -> str:
    array = np.asarray(value)
    exact = array.astype(np.float64) if element_of(array).kind is Kind.FLOAT else array
    return json.dumps(exact.tolist(), separators=(",", ":"))


def _shrink(rule: Rule, failing: _Trial) -> _Trial:
    """Takes the simplest option for each choice in turn, where the rule stays wrong and the program no longer."""
    for _ in range(2):
        for site in list(failing.choices):
            trial = _try(rule, failing.choices | {site: 0}, Random(0), set())
            if trial.fault and len(f"{trial.inputs}{trial.text}") <= len(f"{failing.inputs}{failing.text}") + 8:
                failing = trial
    return failing
