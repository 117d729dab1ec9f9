import functools
import runpy

import numpy as np
import pytest

import opfuse
from tests.programs import ROOT, default_arguments

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_example_matches_the_reference(run, path):
    if run.target in ("cpu", "webgpu") and path.stem.startswith("llama"):
        pytest.skip("two runs of a full-size layer in NumPy take too long")
    run.check_text(path.read_text(), *default_arguments(path.read_text()))


def test_expert_routing_groups_the_rows(run):
    text = (EXAMPLES / "expert_routing.mlir").read_text()
    x, scores = default_arguments(text)
    _, offsets, _, rows = run.check_text(text, x, scores)
    for expert in range(8):
        chosen = (np.argsort(-scores)[:, :2] == expert).any(1)
        assert np.array_equal(rows[offsets[expert] : offsets[expert + 1]], x[chosen])


def test_serving_matches_dense_attention(run, monkeypatch, capsys):
    monkeypatch.setattr(opfuse, "compile", functools.partial(opfuse.compile, target=run.target))
    runpy.run_path(str(EXAMPLES / "serve.py"), run_name="__main__")
    assert capsys.readouterr().out.count(f" on {run.target}: ") == 4
