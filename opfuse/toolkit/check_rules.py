"""Checks a rule on generated instances of its pattern, with no program needed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import VerifyException

from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, make_arguments
from opfuse.rules.driver import Miss, try_rule
from opfuse.rules.syntax import Rule
from opfuse.support.elements import BY_DTYPE, Array, Kind
from opfuse.support.errors import OpfuseError, quoting
from opfuse.text.module import to_text
from opfuse.text.verify import verify
from opfuse.toolkit.check_each import exact_results
from opfuse.toolkit.instances import Instance

INSTANCES = 80  # on which the rule must fire, and be right
MAX_ATTEMPTS = 6000
_PATIENCE = 120  # steps of one search, before it starts afresh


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


def check_rule(rule: Rule, seed: int = 0) -> Verdict:
    """Searches by changing one choice at a time, and keeps a change unless fewer conditions are then met."""
    random = Random(seed)
    seen: set[str] = set()
    current = _Trial({}, -1)
    steps_left = 0
    with quoting(rule.source):
        for _ in range(MAX_ATTEMPTS):
            if steps_left <= 0 or current.progress < 0:
                current, steps_left = _Trial({}, -1), _PATIENCE
            changed = random.sample(list(current.choices), min(random.choice((1, 1, 2, 3)), len(current.choices)))
            trial = _try(
                rule,
                {site: number for site, number in current.choices.items() if site not in changed},
                random,
                seen,
            )
            if trial.fault:
                small = _shrink(rule, trial)
                header = f"// The rule '{rule.name}' is wrong here: {small.fault}"
                return Verdict(len(seen) + 1, small.fault, f"{header}\n{small.inputs}{small.text}\n")
            steps_left -= _PATIENCE // 12 if trial.text else 1  # many searches reach further than one long one
            if trial.text:
                seen.add(trial.text)
            if len(seen) == INSTANCES:
                break
            current = trial if trial.progress >= current.progress else current
    return Verdict(len(seen))


def _try(rule: Rule, choices: dict[str, int], random: Random, seen: set[str]) -> _Trial:
    try:
        instance = Instance(rule, choices, random)
    except VerifyException:
        return _Trial(choices, -1)
    module = ModuleOp([instance.function])
    original = instance.function.clone()
    for old, new in zip(instance.function.args, original.args, strict=True):
        new._name = old.name_hint
    outcome = try_rule(rule, instance.root)
    if outcome is None or isinstance(outcome, Miss):
        return _Trial(instance.choices, outcome.conditions_met if outcome else 0)

    text, fired = to_text(original), len(rule.conditions) + 1
    for arguments in _argument_sets(original) if text not in seen else ():
        try:
            before = exact_results(original, arguments)
        except OpfuseError:
            return _Trial(instance.choices, -1)
        try:
            verify(module)
            fault = compare(exact_results(instance.function, arguments), before, tolerance_of(original)).mismatch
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


def _argument_sets(function: Any) -> Iterator[list[Any]]:
    """Ordinary numbers; then small whole ones, for ties and zeros; then the same with a NaN."""

    def varied(array: Array | int, step: float, seed: int) -> Array | int:
        if isinstance(array, int) or BY_DTYPE[array.dtype].kind is Kind.BOOL:
            return array
        generator = np.random.default_rng([seed, array.size])
        whole = BY_DTYPE[array.dtype].kind is Kind.INTEGER or step == 1
        numbers = (
            generator.integers(-2, 4, array.shape)
            if whole
            else np.round(generator.standard_normal(array.shape) / step) * step
        )
        return np.asarray(numbers).astype(array.dtype)

    shaped = make_arguments(function, {}, default_size=3)
    yield [varied(array, 1 / 16, number) for number, array in enumerate(shaped)]
    whole = [varied(array, 1, number) for number, array in enumerate(shaped)]
    yield whole
    for number, array in enumerate(whole):
        if not isinstance(array, int) and array.size and BY_DTYPE[array.dtype].kind is Kind.FLOAT:
            poisoned = array.copy()
            poisoned.flat[-1] = np.nan
            yield [*whole[:number], poisoned, *whole[number + 1 :]]


def _spelled(value: Array | int) -> str:
    array = np.asarray(value)
    exact = array.astype(np.float64) if BY_DTYPE[array.dtype].kind is Kind.FLOAT else array
    return json.dumps(exact.tolist(), separators=(",", ":"))


def _shrink(rule: Rule, failing: _Trial) -> _Trial:
    """Takes the simplest option for each choice in turn, where the rule stays wrong and the program no longer."""
    for _ in range(2):
        for site in list(failing.choices):
            trial = _try(rule, failing.choices | {site: 0}, Random(0), set())
            if trial.fault and len(f"{trial.inputs}{trial.text}") <= len(f"{failing.inputs}{failing.text}") + 8:
                failing = trial
    return failing
