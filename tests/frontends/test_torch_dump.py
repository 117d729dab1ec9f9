"""OPFUSE_DUMP_DIR saves each program for a bug report."""

import pytest

from opfuse.cli import run

torch = pytest.importorskip("torch")


def model(x, w):
    y = (x @ w).relu()
    torch._dynamo.graph_break()
    return y.softmax(-1)


def test_each_program_runs_alone_with_the_latest_sizes(compiler, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPFUSE_DUMP_DIR", str(folder := tmp_path / "new" / "folder"))
    compiled = compiler(model, dynamic=True)
    for rows in (3, 7):
        compiled(torch.randn(rows, 4, device=compiler.device), torch.randn(4, 5, device=compiler.device))
    saved = list(folder.iterdir())
    assert len(saved) == 2
    for path in saved:
        assert "test_torch_dump.py" in path.read_text() and run.main([str(path), "--check"]) == 0
        assert "tensor<7x5xf32>" in capsys.readouterr().out
