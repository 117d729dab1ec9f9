"""Plug-ins, environment variables and xdsl-opt. Whatever changes the state of a process runs in a new one."""

import numpy as np
import pytest

import opfuse

from .support import HERE, RELU, RESIDUAL, assert_same, in_new_process, op_names

PLUGIN = HERE / "plugin"


def test_a_plugin_file_in_opfuse_run(tmp_path, target):
    words = ["--plugin", PLUGIN / "mylib_plugin.py", "--target", target, "--check", "-o", tmp_path / "out.npz"]
    in_new_process("opfuse-run", PLUGIN / "program.mlir", *words)
    x, w = np.float32([[1, 2], [3, -4]]), np.float32([[0.5, 0], [-1, 0.25]])
    with np.load(tmp_path / "out.npz") as saved:
        results = [saved[f"result{number}"] for number in range(4)]
    assert_same(results, [np.logaddexp(0, x @ w), np.abs(x), np.int32([12, 2]), w.sum(1)])


def test_a_plugin_module_in_opfuse_opt():
    counts = [f"mylib-count{{prefix=mylib.{name}}}" for name in ("softplus", "distance", "copy")]
    words = ["-p", ",".join(["to-kernels", *counts]), "--mylib-count=prefix=mylib.mad times=3", "-p", "lower-to-cuda"]
    done = in_new_process(
        "opfuse-opt", PLUGIN / "program.mlir", "-plugin", "mylib_plugin", *words, "--emit", "cuda", path=[PLUGIN]
    )
    assert done.stderr.splitlines() == [
        "counted mylib.softplus: 1",
        "counted mylib.distance: 0",
        "counted mylib.copy: 0",
        "counted mylib.mad: 3",
    ]
    assert "log1p(exp(" in done.stdout


def test_entry_points_that_name_a_module_and_a_function(tmp_path):
    installed = tmp_path / "mylib-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: mylib\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[opfuse.plugins]\nfirst = mylib_plugin\nsecond = more:register\n")
    (tmp_path / "more.py").write_text(
        "from opfuse import extend\n"
        "def register():\n"
        "    extend.add_rules('rule rooted { match out = abs(x) emit sqrt(mul(x, x)) }')\n"
    )
    printed = in_new_process("opfuse-opt", PLUGIN / "program.mlir", "-p", "apply-rules", path=[PLUGIN, tmp_path]).stdout
    assert "mylib.softplus" in printed and "opf.sqrt" in printed


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(opfuse.OpfuseError):
        opfuse.extend.add_elementwise("relu", arity=1, numpy=np.abs, cuda="{0}")


def build_ptx(**variables):
    pytest.importorskip("cuda.bindings")
    words = [RELU, "-p", "to-cuda", "--emit", "ptx"]
    unset = dict.fromkeys(["OPFUSE_CACHE_DIR", "OPFUSE_CACHE_MB", "OPFUSE_NVRTC_OPTIONS", "XDG_CACHE_HOME"])
    return in_new_process("opfuse-opt", *words, **unset | variables).stdout


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_environment_variables(tmp_path):
    assert ".loc\t" not in build_ptx(HOME=tmp_path)
    assert bytes_in(tmp_path / ".cache" / "opfuse")
    assert ".loc\t" in build_ptx(OPFUSE_CACHE_DIR=tmp_path / "mine", OPFUSE_NVRTC_OPTIONS="-lineinfo")
    assert bytes_in(tmp_path / "mine")
    build_ptx(OPFUSE_CACHE_DIR=tmp_path / "mine", OPFUSE_CACHE_MB=0)
    assert not bytes_in(tmp_path / "mine")


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("opf-cse,fuse-gemm", "kernel.gemm"),
        ("opf-canonicalize,opf-dce,fuse-gemm{skip=grow_epilogue,grow_shared_epilogue}", "kernel.gemm add relu add"),
        ("import-stablehlo,apply-rules,route-attention,route-scan,group-gemm,fuse-elementwise", "matmul kernel.map"),
        ("to-kernels", "kernel.gemm"),
    ],
)
def test_xdsl_opt(command, passes, expected):
    assert op_names(opfuse.parse(command("xdsl-opt", RESIDUAL, "-p", passes).out)) == expected.split()


def test_xdsl_opt_lowers(command):
    lowered = command("xdsl-opt", RESIDUAL, "-p", "to-cuda")
    assert lowered == command("xdsl-opt", RESIDUAL, "-p", "inline,to-kernels,lower-to-cuda")
    assert lowered != command("xdsl-opt", RESIDUAL, "-p", "to-kernels")
