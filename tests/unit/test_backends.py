"""A back end that is defined outside opfuse registers, plans and runs. Its device code is NumPy expressions."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from xdsl.passes import ModulePass

import opfuse
from opfuse.backends import registry
from opfuse.backends.base.backend import Backend, Executable
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import Family, KernelLibrary
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.region_writer import RegionWriter
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.cli import opt, run
from opfuse.dialects import kernel, launch
from opfuse.dialects.locations import error_at
from opfuse.passes.lower.lower_to_launch import lower_to_launch
from opfuse.passes.registry import PASSES
from opfuse.runtime import arrays
from opfuse.support.elements import BF16, F32
from tests.programs import ROOT, assert_matches_reference, default_arguments, random, trace

RESIDUAL = ROOT / "examples" / "residual.mlir"
EXPRESSIONS = {"opf.add": "{0} + {1}", "opf.gelu": "{0} * (1 + np.vectorize(math.erf)({0} / 2**0.5)) / 2"}


class NumpyWriter(RegionWriter):
    def declare(self, value):
        return self.names[value]

    def read(self, argument):
        return f"inputs[{self.inputs.index(argument)}]"

    def expression(self, op):
        if op.name not in EXPRESSIONS:
            raise error_at(op, "has no expression in the toy back end")
        return EXPRESSIONS[op.name].format(*(self.names[each] for each in op.operands))


def gemm_source(op):
    (result,), (product,) = op.epilogue.yielded, op.epilogue.given
    writer = NumpyWriter(op.epilogue, op.epilogue.arguments, [0], [product])
    body = [line.partition(";")[0] for line in writer.statements([result])]
    first, last = f"{writer.names[product]} = a @ b", f"result = {writer.names[result]}"
    return "\n".join(["import math", "a, b, *inputs = operands", first, *body, last])


def add_launch(plan, name, source, views):
    plan.launch(name, "", source, "numpy", blocks=1, threads=1, params=SimpleNamespace(flatten=lambda: (views, 0)))


def plan_gemm(plan, gemm):
    add_launch(plan, gemm.name, gemm.source, [*gemm.inputs, *gemm.outputs])


def plan_copy(plan, source, target):
    add_launch(plan, "copy", "(result,) = operands", [source, target])


KERNELS = KernelLibrary("toy", [Family(kernel.GemmSpec, gemm_source, plan_gemm)], plan_copy, elements=(BF16, F32))


@dataclass(frozen=True)
class LowerToToy(ModulePass):
    name = "lower-to-toy"
    target: str = "toy"

    def apply(self, ctx, op):
        lower_to_launch(op, KERNELS, self.target)


@dataclass
class ToyArray:
    """An array on the toy device."""

    contents: np.ndarray


class ToyArrays(arrays.Framework):
    def describe(self, array):
        return arrays.NUMPY.describe(array.contents)._replace(framework=self, array=array, device=0)

    def to_host(self, array):
        return array.contents

    def from_host(self, array, device):
        return ToyArray(array)


class ToyExecutable(Executable):
    """Binds each launch to whole buffers, and never takes an address."""

    device_name = "a toy"

    def __init__(self, entry):
        self.entry = entry

    def run(self, arguments):
        self.entry.signature.check(arguments)
        plan = ToyBackend().plan(self.entry, [Layout(each.shape, contiguous_strides(each.shape)) for each in arguments])
        memory = [each.framework.to_host(each.array).flatten() for each in arguments]
        memory += [np.empty(each.count, each.element.dtype) for each in plan.buffers[len(arguments) :]]

        def bound(view, buffer):
            strides = [stride * view.element.size for stride in view.strides]
            return np.lib.stride_tricks.as_strided(
                memory[buffer].view(f"V{view.element.size}")[view.offset :], view.shape, strides
            ).view(view.element.dtype)

        for config, buffers in plan.launches:
            *inputs, output = (bound(view, buffers[view.buffer]) for view in config.params)
            exec(config.variant.source, scope := {"np": np, "operands": [each.astype(float) for each in inputs]})
            output[...] = scope["result"]
        return [bound(view, view.buffer) for view in plan.results]


class ToyBackend(Backend):
    name, targets, alias, lowering, emit_forms = "toy", ("toy", "toy2"), "toys", "lower-to-toy", ("numpy",)

    def best_target(self, required):
        return "toy2"

    def load(self, entry):
        return ToyExecutable(entry)

    def plan(self, entry, arguments):
        return Planner(entry.function, KERNELS, entry.donations).plan(arguments, DeviceInfo(entry.target, 1))

    def emit(self, module, target, form, warn):
        return "\n".join(op.text for op in module.ops if isinstance(op, launch.SourceOp)).encode()

    def describe(self, array):
        return ToyArrays().describe(array) if isinstance(array, ToyArray) else None


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(registry.backend_for("cuda"), "best_target", lambda required: None)
    monkeypatch.setitem(PASSES, LowerToToy.name, LowerToToy)
    registry._warn_once.cache_clear()
    registry.register(backend := ToyBackend())
    yield
    registry.BACKENDS.remove(backend)
    arrays.DEVICE_DESCRIBERS.remove(backend.describe)


@pytest.mark.parametrize("name, target", [("toy", "toy"), ("toys", "toy2"), ("auto", "toy2")])
def test_it_runs_the_residual_example(name, target):
    arguments = default_arguments(text := RESIDUAL.read_text().replace("512x1024", "3x1024"))
    program = opfuse.compile(text, target=name)
    assert program.target == target
    assert_matches_reference(text, arguments, [program(*arguments)])


@pytest.mark.parametrize("target", ["toy", "cpu", "sm_90a"])
def test_its_arrays_work_on_every_target(request, target):
    if target == "sm_90a":
        request.getfixturevalue("stand_in")  # whose kernels compute nothing
    a, b = random("3x4xf32"), random("4x5xf32", 1)
    result = opfuse.compile(trace(lambda ops, a, b: ops.matmul(a, b), a, b), target=target)(ToyArray(a), b)
    assert result.contents.shape == (3, 5) and (target == "sm_90a" or np.allclose(result.contents, a @ b, atol=1e-6))


def test_the_commands_take_its_targets_and_forms(capsys):
    assert run.main([str(RESIDUAL), "--target", "toy", "--input", "x=2x1024", "--check"]) == 0
    assert "ran @main on toy (a toy)" in capsys.readouterr().out
    assert opt.main([str(RESIDUAL), "--target", "toy2", "--emit", "plan"]) == 0
    assert "variant numpy\n    buffers %x, %w, %bias, result0" in capsys.readouterr().out
    assert opt.main([str(RESIDUAL), "--target", "toy", "-p", "to-kernels,lower-to-toy", "--emit", "numpy"]) == 0
    assert "= a @ b" in capsys.readouterr().out
    assert run.main([str(RESIDUAL), "--target", "toy", "--input", "x=2x1024", "--bench"]) == 1
    assert "kernels cannot be timed on a toy" in capsys.readouterr().err


@pytest.mark.parametrize(
    "body, type, message",
    [
        (lambda ops, x: ops.cumsum(x, axis=0), "4x4xf32", "3:5: error: .*toy back end lacks the family 'scan'"),
        (lambda ops, x: ops.tanh(ops.matmul(x, x)), "4x4xf32", "4:5: error: 'opf.tanh' has no expression"),
        (lambda ops, x: ops.matmul(x, x), "4x4xf64", "error: .* uses f64, which the toy back end lacks"),
    ],
    ids=["family", "op", "element"],
)
def test_what_it_lacks_is_an_error_unless_the_target_is_auto(body, type, message):
    text, x = trace(body, type), random(type)
    with pytest.raises(opfuse.OpfuseError, match=message) as caught:
        opfuse.compile(text, target="toy")
    assert caught.value.location and caught.value.excerpt
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        program, _ = (opfuse.compile(text) for _ in range(2))
    assert [str(each.message).partition(":")[0] for each in warned] == ["opfuse runs on the cpu target, and not on toy"]
    assert program.target == "cpu"
    assert_matches_reference(text, [x], [program(x)])


def test_a_program_that_is_lowered_for_another_back_end_is_refused():
    with pytest.raises(opfuse.OpfuseError, match="already lowered for sm_90a, so it cannot run on toy"):
        opfuse.compile(RESIDUAL, target="toy", pipeline=opfuse.Pipeline("to-cuda"))


def test_a_targets_name_is_taken_once():
    with pytest.raises(opfuse.OpfuseError, match="there is already a target named 'toy"):
        registry.register(ToyBackend())
