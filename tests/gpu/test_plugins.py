"""Plug-ins' kernels against their NumPy references, with epilogues, odd sizes and any strides."""

import json

import numpy as np
import pytest

from opfuse import OpfuseError, build, extend
from opfuse.cli import run as run_command
from tests.plugins import RECURRENCE
from tests.programs import random

pytestmark = pytest.mark.usefixtures("plugins")


def text_of(body, **types):
    return str(build.module(body, **{name: f"tensor<{type}>" for name, type in types.items()}))


def kernels(run, text):
    return [op.name for op in run.compile(text).module.walk() if op.regions and op.name.startswith("kernel.")]


@pytest.mark.parametrize("of", ["f32", "bf16"])
def test_the_recurrence_with_a_gate(run, of):
    def gated(a, b, gate, bias):
        h = build.op("ssm.recurrence", a, b)
        return build.add(build.mul(h, build.silu(gate)), bias), build.cast(h, "f32")

    text = text_of(gated, a=f"?x?x?x{of}", b=f"?x?x?x{of}", gate=f"?x?x?x{of}", bias=f"?x{of}")
    assert kernels(run, text) == ["kernel.plugin"]
    for shape in ["2x100x48", "1x1x1", "3x5x33", "0x4x8", "2x0x8"]:
        a, b, gate = (random(f"{shape}x{of}", seed, 0.5) for seed in range(3))
        run.check_text(text, a, b, gate, random(f"{shape.split('x')[-1]}x{of}"))


def test_batch_axes_broadcast_and_take_any_strides(run):
    text = text_of(lambda a, b: build.op("ssm.recurrence", a, b), a="3x1x20x40xf32", b="2x3x4x20x40xf32")
    b = random("40x4x2x20x3xf32").transpose(2, 4, 1, 3, 0)[:, ::-1]
    run.check_text(text, random("3x1x20x40xf32", 1, 0.5), b)


def test_the_closed_form_is_raised(run):
    forget, b, gate = (random("2x200x48xf32", seed) for seed in range(3))
    text = (RECURRENCE / "gated.mlir").read_text()
    assert kernels(run, text) == ["kernel.map", "kernel.plugin"]
    run.check_text(text, forget, b, gate)


def test_each_result_has_its_own_epilogue(run):
    def body(x, w, residual):
        centered, mean = build.op("test.center", x, w, scale=0.5, negate=True)
        return build.add(centered, residual), build.compare(mean, 0, predicate="gt"), mean

    text = text_of(body, x="?x3x?xf16", w="?xf32", residual="3x?xf16")
    assert kernels(run, text) == ["kernel.plugin"]
    run.check_text(text, random("2x3x70xf16"), random("70xf32"), random("3x70xf16"))


def test_a_result_that_nothing_reads(run):
    def body(x, w, counts):
        return build.op("test.center", x, w)[1], build.neg(build.op("test.windows", counts, k=3)[1])

    text = text_of(body, x="9xf32", w="9xf32", counts="?x?xi32")
    assert kernels(run, text) == ["kernel.plugin", "kernel.plugin", "kernel.map"]
    run.check_text(text, random("9xf32"), random("9xf32"), random("40x11xi32"))


def test_without_fusion(run):
    text = text_of(lambda x: build.op("test.windows", x, k=2), x="5x7xi32")
    run.check_text(text, random("5x7xi32"), pipeline="")


def test_a_graph_replays_the_kernel(gpu):
    text = text_of(lambda a, b: build.relu(build.op("ssm.recurrence", a, b)), a="2x9x8xf32", b="2x9x8xf32")
    a, b = random("2x9x8xf32"), random("2x9x8xf32", 1)
    wanted, program = gpu.check_text(text, a, b), gpu.compile(text, graph=True)
    a, b = gpu.place(a), gpu.place(b)
    for _ in range(4):
        np.testing.assert_array_equal(gpu.fetch(program(a, b)), wanted)


def test_bench_times_the_kernel(hopper, capsys):
    assert run_command.main([str(RECURRENCE / "gated.mlir"), "--bench", "--json"]) == 0
    *_, timing = json.loads(capsys.readouterr().out)["kernels"]
    assert timing["kernel"] == "ssm_recurrence_silu_mul" and timing["terabytes_per_second"] > 0


def test_a_mistake_in_wgsl_has_the_plugins_own_line(webgpu):
    code = "// a comment\nfn kernel(args: Args, group: u32, thread: u32) {\n  store_out(load_y(group), group);\n}"
    extend.add_op("my.op(x: f32[n]) -> f32[n]", numpy=np.copy, wgsl=extend.Kernel(code, lambda sizes: (sizes.n, 1)))
    with pytest.raises(OpfuseError, match=r"(?s)<string>:3:\d+: error: the WGSL of my_op .*load_y.*:3:13"):
        webgpu.check_text(text_of(lambda x: build.op("my.op", x), x="4xf32"), random("4xf32"))


def test_an_elementwise_op_in_the_epilogue(run):
    cube = {"cuda": "{0} * {0} * {0}", "wgsl": "{0} * {0} * {type}({0})"}
    extend.add_elementwise("my.cube", arity=1, numpy=lambda x: x**3, **cube)
    text = text_of(lambda a: build.op("my.cube", build.op("ssm.recurrence", a, a)), a="9x8xf32")
    run.check_text(text, random("9x8xf32"))
