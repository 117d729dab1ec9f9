"""Damaged programs, rules and pipelines give a result or an OpfuseError, and never a traceback."""

import re
from contextlib import suppress
from random import Random

import pytest

import opfuse
from tests.programs import CASES, ROOT, default_arguments

_TOKEN = re.compile(r'"[^"\n]*"|[%@!#]?[\w.]+|\s+|.')
SMALL_CASES = [path for path in CASES if path.stat().st_size < 1200 and "attention" not in path.stem]
RULES = [ROOT / "tests/lit/rules/Inputs/language.rules", ROOT / "examples/tutorial/scale.rules"]


def damaged(text, pick):
    tokens = _TOKEN.findall(re.sub(r"//.*", "", text))
    for _ in range(pick.choice([1, 1, 2])):
        at = pick.choice([number for number, token in enumerate(tokens) if token.strip()])
        alike = [token for token in tokens if token[:1] == tokens[at][:1]]
        tokens[at] = pick.choice(
            [pick.choice(alike), pick.choice(alike), pick.choice(tokens), "", "0", "-1", "?", "index"]
        )
    return "".join(tokens)


def outcomes(attempt, seeds):
    """Whether each damaged text got through."""
    seen = set()
    for seed in seeds:
        try:
            attempt(Random(seed))
            seen.add(True)
        except opfuse.OpfuseError:
            seen.add(False)
    return seen


def damaged_program(pick):
    module = opfuse.load(pick.choice(SMALL_CASES))
    with suppress(opfuse.OpfuseError):
        opfuse.Pipeline(pick.choice(["", "", "to-kernels", "to-cuda"])).run(module)
    text = damaged(str(module), pick)
    opfuse.Pipeline("to-kernels").run(opfuse.parse(text))
    opfuse.compile(text, target="cpu")(*default_arguments(text))


def damaged_rules(pick):
    pipeline = opfuse.Pipeline("", rules=damaged(pick.choice(RULES).read_text(), pick), remarks=len)
    for path in ("tests/lit/rules/language.mlir", "examples/tutorial/scaled.mlir"):
        pipeline.run(opfuse.load(ROOT / path))


def damaged_pipeline(pick):
    opfuse.Pipeline(damaged('builtin.module(cse, fuse-gemm{skip=pair_products}, lower-to-cuda{target="sm_80"})', pick))


@pytest.mark.parametrize("attempt", [damaged_program, damaged_rules, damaged_pipeline])
def test_damage_is_reported(attempt):
    assert outcomes(attempt, range(300)) == {True, False}


@pytest.mark.parametrize("before", ["", "func.func @main() attributes {a.b = "])
def test_a_long_string_that_never_closes_is_refused_at_once(before):
    with pytest.raises(opfuse.OpfuseError, match="before closing string"):
        opfuse.parse(f'{before}"{"x" * 5000}\n')
