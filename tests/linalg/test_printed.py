"""import-linalg on text that MLIR's own tools printed. regenerate.py says where each file and its results came from."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import opfuse
from opfuse.reference.compare import compare
from opfuse.support.elements import F32
from tests.programs import as_tuple

HERE = Path(__file__).parent
PRINTED = sorted((HERE / "printed").glob("*.mlir"))


def assert_gives_stored_results(module, name):
    with np.load(HERE / "printed" / f"{name}.npz") as stored:
        arguments, wanted = ([stored[key] for key in stored if key.startswith(kind)] for kind in ("arg", "result"))
    results = as_tuple(opfuse.compile(module, target="cpu")(*arguments))
    assert [each.dtype for each in results] == [each.dtype for each in wanted]
    outcomes = (compare([result], [each], F32.tolerance) for result, each in zip(results, wanted, strict=True))
    assert {number: outcome.mismatch for number, outcome in enumerate(outcomes) if outcome.mismatch} == {}


@pytest.mark.parametrize("path", PRINTED, ids=lambda path: path.stem)
def test_results_are_the_frameworks(path):
    assert_gives_stored_results(opfuse.load(path), path.stem)


@pytest.mark.parametrize("name", ["named_ops", "indexing"])
def test_text_as_a_person_writes_it_and_as_opfuse_prints_it(name):
    assert_gives_stored_results(opfuse.parse(str(opfuse.load(HERE / "written" / f"{name}.mlir"))), name)


@pytest.mark.parametrize(
    "name, kernels",
    [
        ("residual", {"gemm": 1}),
        ("swiglu", {"reduce": 1, "gemm": 2}),
        ("attention", {"attention": 1}),
        ("sdpa", {"attention": 1}),
        ("causal", {"attention": 1}),
        ("encoder", {"gemm": 4, "attention": 1, "reduce": 2}),
        ("embedding", {"map": 1}),
    ],
)
def test_layers_reach_their_kernels(name, kernels):
    opfuse.Pipeline().run(module := opfuse.load(HERE / "printed" / f"{name}.mlir"))
    (function,) = module.ops
    assert (
        Counter(op.name.removeprefix("kernel.") for op in function.body.ops if op.regions or "attention" in op.name)
        == kernels
    )


def test_sizes_that_the_program_asserts_are_checked_at_the_call():
    program = opfuse.compile(HERE / "printed" / "attention.mlir", target="cpu")
    with pytest.raises(opfuse.OpfuseError, match="expected the size 's0' to be equal to 5"):
        program(*(np.ones((2, 3, size, 16), np.float32) for size in (5, 4, 4)))
