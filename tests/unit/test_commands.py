import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from opfuse.backends.cpu import backend as cpu
from opfuse.cli import opt, run
from tests.programs import ROOT, trace

SCAN = """// input: x=[1,2,3]
func.func @main(%x: tensor<?xi32>, %scale: tensor<?xi32>) -> tensor<?xi32> {
  %0 = opf.cumsum %x : (tensor<?xi32>) -> tensor<?xi32>
  %1 = opf.mul %0, %scale : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
  return %1 : tensor<?xi32>
}
"""


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scan.mlir").write_text(SCAN)
    return "scan.mlir"


def test_inputs_come_from_comments_flags_and_files(scan):
    np.save("scale.npy", np.array([1, 10, 100], ">i4"))
    assert run.main([scan, "--input", "scale=@scale.npy", "--output", "out.npz", "--target", "cpu"]) == 0
    assert np.load("out.npz")["result0"].tolist() == [1, 30, 600]
    assert run.main([scan, "--input", "x=7", "--output", "out.npz", "--target", "cpu"]) == 0
    assert np.load("out.npz")["result0"].shape == (7,)  # scale's size follows from x's


@pytest.mark.parametrize(
    "given, message",
    [
        ("scal=3", "has no argument 'scal'; did you mean 'scale'?"),
        ("scale", "expected an input as name="),
        ("scale=[1.5,2,3]", "expected 'scale' to hold i32 numbers, got 1.5"),
        ("scale=[[1],[2,3]]", "equal lengths"),
        ("scale=2x2", "to be tensor<?xi32>, got shape [2, 2]"),
        ("scale=4", "scan.mlir:4:3: error: expected dimension 0 of operand 1 to be equal to 3"),
        ("scale=@missing.npy", "cannot read missing.npy"),
        ("scale=@objects.npy", "pickles are refused"),
        ("scale=" + "9" * 30, "too large"),
        pytest.param("scale=" + "9" * 5000, "expected sizes", id="digits"),
        pytest.param("scale=" + "1x" * 70 + "1", "expected sizes", id="axes"),
    ],
)
def test_bad_inputs(scan, capsys, given, message):
    np.save("objects.npy", np.array([{}]))
    assert run.main([scan, "--input", given]) == 1
    assert message in capsys.readouterr().err


def test_a_mismatch_fails_the_check(scan, capsys, monkeypatch):
    honest = cpu.interpret
    monkeypatch.setattr(cpu, "interpret", lambda *given: [each + 1 for each in honest(*given)])
    assert run.main([scan, "--check", "--target", "cpu"]) == 1
    assert "check failed: result 0 is" in capsys.readouterr().err


def test_an_error_has_a_caret_and_leaves_the_output_file(tmp_path, capsys):
    (bad := tmp_path / "bad.mlir").write_text(SCAN.replace("opf.mul", "opf.mull"))
    (out := tmp_path / "out.mlir").write_text("kept")
    assert opt.main([str(bad), "-o", str(out)]) == 1
    heading, line, caret = capsys.readouterr().err.splitlines()
    assert heading == f"{bad}:4:8: error: unknown op 'opf.mull'; did you mean 'opf.mul'?"
    assert line[len(caret) - 1 :].startswith("opf.mull") and out.read_text() == "kept"


@pytest.mark.parametrize(
    "comment, message",
    [("// expected-error {{nothing}}\n", 'expected error "nothing" was not produced'), ("oops\n", "unexpected error")],
)
def test_verify_diagnostics_fails_both_ways(tmp_path, capsys, comment, message):
    (path := tmp_path / "test.mlir").write_text(comment + SCAN)
    assert opt.main([str(path), "--verify-diagnostics"]) == 1
    assert message in capsys.readouterr().err


def test_an_empty_file_and_a_module_wrapper(scan, capsys):
    Path("empty.mlir").write_bytes(b"")
    assert opt.main(["empty.mlir", "--to-cuda"]) == 0 and run.main(["empty.mlir"]) == 1
    assert "the program has no functions" in capsys.readouterr().err
    Path(scan).write_text(f"// déjà vu\nmodule @wrapped attributes {{my.note}} {{\n{SCAN}}}", "utf-8")
    assert run.main([scan, "--input", "scale=[1,1,1]", "--target", "cpu"]) == 0
    assert "[1, 3, 6]" in capsys.readouterr().out


def test_arrays_in_fortran_order_and_in_archives(scan, capsys):
    Path(scan).write_text(trace(lambda ops, x, y: (ops.cumsum(x), y), "2x2xf32", "2xbf16"))
    x = np.asfortranarray([[1, 2], [3, 4]], ">f4")
    np.save("x.npy", x)
    np.savez_compressed("both.npz", arg0=x, arg1=np.array([0.5, 7], np.float32), other=x)
    for flags in (["--input", "arg0=@x.npy", "--input", "arg1=@both.npz"], ["--weights", "both.npz"]):
        assert run.main([scan, *flags, "--target", "cpu"]) == 0
        assert "[1, 3, 6, 10]\nresult 1: tensor<2xbf16> [0.5, 7]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, message",
    [
        ("others.npz", "no array in others.npz is named as"),
        ("objects.npz", "pickles are refused"),
        ("scan.mlir", "to be a .safetensors or .npz"),
        ("none.safetensors", "cannot read"),
    ],
)
def test_bad_weights(scan, capsys, name, message):
    np.savez("others.npz", y=np.ones(3))
    np.savez("objects.npz", x=np.array([{}]))
    assert run.main([scan, "--weights", name]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, capsys, encoding):
    (path := tmp_path / "é scan.mlir").write_bytes(SCAN.replace("\n", "\r\n").encode(encoding))
    assert run.main([str(path), "--input", "scale=[1,1,1]", "--target", "cpu"]) == 0
    assert "[1, 3, 6]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--cse", "--emit", "cuda"], "add -p to-cuda"),
        (["--fuse-gem"], "did you mean '--fuse-gemm'"),
        (["--lower-to-cuda"], "run to-kernels first"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert opt.main([str(ROOT / "examples/residual.mlir"), *flags]) == 1
    assert message in capsys.readouterr().err


CALLS = """!t = tensor<?xf32>
func.func private @sum(%a: !t, %b: !t) -> !t {
  %0 = opf.add %a, %b : (!t, !t) -> !t
  return %0 : !t
}
func.func @main(%x: !t, %y: !t) -> !t {
  %0 = func.call @sum(%x, %y) : (!t, !t) -> !t
  %1 = opf.mul %0, %x : (!t, !t) -> !t
  return %1 : !t
}
"""
STABLEHLO = """!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {
  %0 = "stablehlo.add"(%x, %x) : (!t, !t) -> !t
  return %0 : !t
}
"""


def test_sizes_are_followed_through_calls(scan, capsys):
    Path(scan).write_text(CALLS)
    assert run.main([scan, "--input", "x=3", "--check", "--target", "cpu"]) == 0
    assert "result 0: tensor<3xf32>" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text, passes",
    [(CALLS, "apply-rules"), (CALLS, "to-kernels"), (STABLEHLO, "to-kernels")],
    ids=lambda each: each[:11],
)
def test_check_each_sees_into_calls_and_stablehlo(scan, capsys, text, passes):
    Path(scan).write_text(text)
    Path("wrong.rules").write_text("rule wrong { match out = add(a, b) emit sub(a, b) }")
    assert opt.main([scan, "-p", passes, "--check-each"]) == 0
    assert opt.main([scan, "-p", passes, "--check-each", "--rules", "wrong.rules"]) == 1
    assert "the rule 'wrong' (wrong.rules:1:6) changed a value" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--input", "arg0=@n.npz"], ["--weights", "n.npz"]])
@pytest.mark.parametrize("stored, status", [(3, 0), (2.5, 1), (np.nan, 1), ("3", 1), ([3], 1)])
def test_an_index_from_a_file_is_one_integer(scan, capsys, flags, stored, status):
    Path(scan).write_text(trace(lambda ops, n: ops.cast(n, to="i32"), "index"))
    np.savez("n.npz", arg0=stored)
    assert run.main([scan, *flags, "--target", "cpu"]) == status
    assert ("expected one integer" if status else "tensor<i32> [3]") in "".join(capsys.readouterr())


@pytest.mark.parametrize("command", [opt, run])
@pytest.mark.parametrize("output", ["loop", "missing/", "missing/out", ".", ""])
def test_outputs_that_cannot_be_written(scan, capsys, command, output):
    os.symlink("loop", "loop")
    assert command.main([scan, "-o", output]) == 1
    assert f"error: cannot write {output}: " in capsys.readouterr().err and sorted(os.listdir()) == ["loop", scan]


def test_a_stream_named_as_a_file_keeps_what_it_has(scan):
    with open("log", "a") as log:
        print("kept", file=log, flush=True)
        assert opt.main([scan, "-o", f"/dev/fd/{log.fileno()}"]) == 0
    assert Path("log").read_text().startswith("kept\nbuiltin.module")


def test_standard_streams_that_are_closed_or_full(scan, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        for name, stream, file in (("stdin", None, "-"), ("stdout", None, scan), ("stdout", full, scan)):
            patch.setattr(sys, name, stream)
            assert opt.main([file]) == 1
    closed_input, closed_output, no_space = capsys.readouterr().err.splitlines()
    assert "input: it is closed" in closed_input and "output: it is closed" in closed_output and "No space" in no_space


def test_results_on_standard_output_are_alone_there(scan, capsysbinary):
    assert run.main([scan, "--input", "scale=[1,1,1]", "-o", "-", "--target", "cpu"]) == 0
    assert np.load(io.BytesIO(capsysbinary.readouterr().out))["result0"].tolist() == [1, 3, 6]


@pytest.mark.parametrize("name", ["-cse", "-timing", os.fsdecode(b"\xff.mlir")], ids=ascii)
def test_odd_file_names(scan, capsys, name):
    Path(name).write_text(SCAN)
    assert opt.main(["--print-debuginfo", "--", name]) == 0 and "opf.cumsum" in capsys.readouterr().out


def test_every_pipeline_given_to_run_counts(scan, capsys):
    assert run.main([scan, "-p", "bogus", "-p", "dce", "--target", "cpu"]) == 1
    assert "unknown pass 'bogus'" in capsys.readouterr().err
