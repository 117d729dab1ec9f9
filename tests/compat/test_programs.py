"""Stored .mlir files give the results that they gave under release 1."""

import pytest

import opfuse

from .support import HERE, assert_same, stored

IN_OPF = [
    *("attention", "elements", "float_ops", "integer_ops", "layers"),
    *("movement", "residual", "scans", "serving", "sizes"),
]
ALL = [*IN_OPF, "stablehlo"]


@pytest.mark.parametrize("name", ALL)
def test_results(name, target):
    arguments, expected = stored(name)
    assert_same(opfuse.compile(HERE / "programs" / f"{name}.mlir", target=target)(*arguments), expected)


@pytest.mark.parametrize("form", ["custom", "generic"])
@pytest.mark.parametrize("name", IN_OPF)
def test_results_of_printed_programs(name, form):
    arguments, expected = stored(name)
    program = opfuse.compile(HERE / "printed" / f"{name}.{form}.mlir", target="cpu", pipeline="")
    assert_same(program(*arguments), expected)


@pytest.mark.parametrize("form", ["custom", "generic"])
def test_stored_locations_reach_remarks(form):
    remarks = []
    opfuse.Pipeline(remarks=remarks.append).run(opfuse.load(HERE / "printed" / f"residual.{form}.mlir"))
    assert any(line.startswith("residual.mlir:5:3: remark: 'opf.matmul'") for line in remarks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    original = HERE / "programs" / "residual.mlir"
    (tmp_path / "a.mlir").write_text("// é\n" + original.read_text(), encoding=encoding, newline=newline)
    assert str(opfuse.load(tmp_path / "a.mlir")) == str(opfuse.load(original))
