"""Damaged programs, rules, pipelines and inputs give a result or an OpfuseError, and never a traceback."""

import io
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import pytest
import safetensors.numpy

import opfuse
from opfuse.pipeline import load_rules
from opfuse.program import entry_function
from opfuse.reference.inputs import make_arguments, parse_input
from opfuse.support.errors import Source
from opfuse.text.parser import parse_source
from tests.programs import CASES, ROOT, default_arguments, trace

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
    compile_and_run(text)


def compile_and_run(text):
    opfuse.Pipeline("to-kernels").run(module := opfuse.parse(text))
    opfuse.compile(text, target="cpu")(*default_arguments(str(module)))


def damaged_stablehlo(pick):
    parts = (ROOT / "tests/lit/passes/import-stablehlo.mlir").read_text().split("// -----")
    compile_and_run(damaged(pick.choice(parts), pick))


def damaged_bytes(data, pick):
    at = pick.randrange(len(data))
    new = pick.choice([b"", bytes([pick.randrange(256)]), b"9" * 30, pick.choice([b"(", b"[", b"<", b"{"]) * 2000])
    return data[:at] + new + data[at + pick.choice([0, 1, 1, 8, len(data)]) :]


def damaged_file(pick):
    parse_source(Source.decode("damaged.mlir", damaged_bytes(pick.choice(SMALL_CASES).read_bytes(), pick)))


def damaged_input(pick):
    text = trace(lambda ops, x, at, n: ops.take(x, at, axis=0), "?x2xbf16", "?xi32", "index")
    function, stored = entry_function(opfuse.parse(text)), io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        kind, array = pick.choice(["npy", "npz", "safetensors"]), np.ones((3, 2), np.float32)
        np.save(stored, array) if kind == "npy" else np.savez_compressed(stored, arg0=array)
        contents = safetensors.numpy.save({"arg0": array}) if kind == "safetensors" else stored.getvalue()
        Path(folder, f"x.{kind}").write_bytes(damaged_bytes(contents, pick))
        written = pick.choice(["arg0=3x2", "arg0=[[1.5,NaN],[2e9,-3]]", "arg1=[0,1,-7]", "arg2=5"])
        given = pick.choice(
            [f"arg0=@x.{kind}", damaged(written, pick), damaged_bytes(written.encode(), pick).decode("latin-1")]
        )
        arguments = make_arguments(function, dict([parse_input(given, function, Path(folder))]))
    opfuse.compile(text, target="cpu", pipeline="")(*arguments)


def damaged_rules(pick):
    pipeline = opfuse.Pipeline("", rules=damaged(pick.choice(RULES).read_text(), pick), remarks=len)
    for path in ("tests/lit/rules/language.mlir", "examples/tutorial/scaled.mlir"):
        pipeline.run(opfuse.load(ROOT / path))


def damaged_pipeline(pick):
    opfuse.Pipeline(damaged('builtin.module(cse, fuse-gemm{skip=pair_products}, lower-to-cuda{target="sm_80"})', pick))


@pytest.mark.parametrize(
    "attempt", [damaged_program, damaged_stablehlo, damaged_file, damaged_input, damaged_rules, damaged_pipeline]
)
def test_damage_is_reported(attempt):
    assert outcomes(attempt, range(int(os.environ.get("OPFUSE_TEST_EXAMPLES", 150)))) == {True, False}


def test_100_levels_of_nesting_are_read_and_no_more():
    def program(depth):
        return f"func.func @main() attributes {{a.b = {'[' * (depth - 1)}{']' * (depth - 1)}}} {{ return }}"

    def rule(depth):
        return f"rule deep {{ match out = {'neg(' * depth}x{')' * depth} emit x }}"

    def chain(depth):
        return f"rule long {{ match out = neg(x) where 0{' + 1' * (depth - 1)} == 0 emit x }}"

    def patterns(depth):
        return "pattern p0(x) = x\n" + "".join(f"pattern p{n + 1}(x) = neg(p{n}(x))\n" for n in range(depth))

    assert "[" * 99 in str(opfuse.parse(program(100)))
    assert len(load_rules(rule(100) + chain(100) + patterns(100))) == 2
    for read, text in ((opfuse.parse, program), (load_rules, rule), (load_rules, chain), (load_rules, patterns)):
        for depth in (101, 3000):
            with pytest.raises(opfuse.OpfuseError, match="nested too deeply: the limit is 100"):
                read(text(depth))


def test_brackets_in_strings_and_comments_do_not_nest():
    assert "(" * 200 in str(opfuse.parse(f'// {"[" * 200}\nfunc.func @"\\"{"(" * 200}"() {{ return }}'))


@pytest.mark.parametrize(
    "name, first, step", [("#a", "1", "[{0}]"), ("#a", "1", "[{0}, {0}]"), ("!a", "f32", "tuple<{0}, {0}>")]
)
def test_aliases_that_nest_or_double_are_refused(name, first, step):
    aliases = "".join(f"{name}{n + 1} = {step.format(f'{name}{n}')}\n" for n in range(200))
    with pytest.raises(opfuse.OpfuseError, match="to expand to at most 100 levels and 100,000 parts"):
        opfuse.parse(f"{name}0 = {first}\n{aliases}func.func @main() attributes {{a.b = {name}200}} {{ return }}")


@pytest.mark.parametrize("step", ["callsite({0} at unknown)", "fused[{0}, {0}]"])
def test_a_location_that_nests_or_doubles_keeps_its_place(step):
    aliases = "".join(f"#a{n + 1} = loc({step.format(f'#a{n}')})\n" for n in range(600))
    with pytest.raises(opfuse.OpfuseError, match=r"^model.py:7:3: error"):
        opfuse.parse(f'#a0 = loc("model.py":7:3)\n{aliases}func.func @main() -> index {{ return loc(#a600) }}')


def test_a_long_affine_expression_is_refused():
    with pytest.raises(opfuse.OpfuseError, match="at most 100 operators"):
        opfuse.parse(f"#map = affine_map<(i) -> (i{' floordiv 2 + i' * 2000})>")


def test_patterns_that_double_are_refused():
    doubling = "".join(f"pattern p{n + 1}(x) = add(p{n}(x), p{n}(x))\n" for n in range(60))
    with pytest.raises(opfuse.OpfuseError, match="expands to more than 10,000 terms"):
        load_rules(f"pattern p0(x) = neg(x)\n{doubling}")


def test_a_rule_that_emits_a_huge_constant_does_not_expand_it():
    module = opfuse.parse(trace(lambda ops, x: ops.xor(x, x), "1000000x1000000xi32"))
    opfuse.Pipeline("to-cuda", rules="rule zero { match out = xor(x, x) emit 0 }").run(module)
    assert "dense<0> : tensor<i32>" in str(module)


@pytest.mark.parametrize("before", ["", "func.func @main() attributes {a.b = "])
def test_a_long_string_that_never_closes_is_refused_at_once(before):
    with pytest.raises(opfuse.OpfuseError, match="before closing string"):
        opfuse.parse(f'{before}"{"x" * 5000}\n')
