"""The passes over a row that a reduction takes, and the schedules that it may get, with no GPU."""

import importlib.util
from random import Random

import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.cuda.driver.nvrtc import compile_variants
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.backends.cuda.kernels.reduce import family
from opfuse.backends.cuda.kernels.reduce.schedule import candidates
from opfuse.dialects import kernel
from opfuse.dialects.kernel.fold_passes import fold_passes
from opfuse.program import entry_function
from tests.programs import trace


def reduced(ops, x, kind="sum"):
    return ops.reduce(x, kind=kind, axes=[1], keepdims=True)


def sum_of_squares(ops, x, centre):
    return reduced(ops, ops.mul(centred := ops.sub(x, centre), centred))


@pytest.mark.parametrize(
    "body, passes",
    [
        (lambda ops, x, y: ops.softmax(x, axis=1), 1),
        (lambda ops, x, y: sum_of_squares(ops, x, ops.neg(reduced(ops, x))), 1),
        (lambda ops, x, y: ops.sub(reduced(ops, x, "max"), reduced(ops, x, "min")), 1),
        (lambda ops, x, y: reduced(ops, ops.mul(ops.softmax(x, axis=1), y)), 2),
        (lambda ops, x, y: sum_of_squares(ops, x, reduced(ops, x, "max")), 2),  # no algorithm joins these
        (lambda ops, x, y: sum_of_squares(ops, x, reduced(ops, ops.mul(x, y))), 2),  # the first sum is of other terms
        (lambda ops, x, y: sum_of_squares(ops, x, ops.mul(reduced(ops, x), y)), 2),  # the centre varies along the row
    ],
)
def test_folds_share_passes_where_they_can(body, passes):
    opfuse.Pipeline("to-kernels").run(module := opfuse.parse(trace(body, "4x9xf32", "4x9xf32")))
    (op,) = (op for op in module.walk() if isinstance(op, kernel.KernelOp))
    assert len(fold_passes(op.body, online=True)) == passes


def planner_of(body, *types, target="sm_90a"):
    opfuse.Pipeline("to-cuda", target=target).run(module := opfuse.parse(trace(body, *types)))
    return Planner(entry_function(module), CUDA_KERNELS)


@pytest.mark.parametrize("device", [DeviceInfo(), DeviceInfo(max_cluster=2), DeviceInfo("sm_80", 108)], ids=str)
def test_every_candidate_meets_what_the_kernel_assumes(monkeypatch, device):
    def check(problem, device):
        for each in (found := candidates(problem, device)):
            assert each.cluster <= (device.max_cluster if device.is_hopper else 1) and each.blocks(problem) > 0
            assert each.threads % each.row_threads == 0 and each.threads * each.blocks_per_sm(problem) <= 2048
            step = each.row_threads * each.cluster
            assert not each.is_resident or (each.vectors - 1) * step < max(problem.vectors, 1) <= each.vectors * step
            assert each.depth == 1 or each.shared_bytes(problem) == 0
        return found[0]

    monkeypatch.setattr(family, "choose", check)
    planner = planner_of(lambda ops, x: (ops.softmax(x, axis=1), reduced(ops, x)), "?x?x?xf16", target=device.target)
    pick = Random(0)
    for _ in range(200):
        shape = tuple(pick.choice([1, int(2 ** pick.uniform(0, most))]) for most in (14, 22, 12))
        assert planner.plan([Layout(shape, contiguous_strides(shape))], device).launches


def add_and_norm(ops, x, row):
    return ops.layer_norm(ops.add(x, ops.slice(x, axis=0, step=-1)), row, row, eps=1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")
@pytest.mark.parametrize(
    "body, types, target",
    [
        (lambda ops, x: ops.softmax(x, axis=1), ["4096x50257xbf16"], "sm_90a"),
        (lambda ops, x: ops.softmax(x, axis=1), ["2048x128256xbf16"], "sm_80"),
        (lambda ops, x: ops.softmax(x, axis=1), ["262144x197xbf16"], "sm_80"),
        (lambda ops, x: ops.softmax(x, axis=1), ["32x256x4096xbf16"], "sm_90a"),
        (lambda ops, x: sum_of_squares(ops, x, reduced(ops, x)), ["1x65536x1024xf32"], "sm_90a"),
        (add_and_norm, ["32768x4096xbf16", "4096xbf16"], "sm_90a"),
    ],
)
def test_it_builds_with_no_spill(body, types, target):
    plan = planner_of(body, *types, target=target).main_plan(DeviceInfo(target))
    built = compile_variants((launch.variant for launch in plan.launches), target)
    assert built and [line for binary in built.values() for line in binary.slowdowns()] == []
