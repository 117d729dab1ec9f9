"""A plan that is made from an earlier one equals the plan that is made from nothing."""

from random import Random
from unittest.mock import Mock

import numpy as np
import pytest

import opfuse
from opfuse.backends.base import replanner
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.recipe import Recipe
from tests.programs import trace

DEPTH, HEADS, SIZE = 5, 4, 64
WIDTH = HEADS * SIZE
CACHE = f"1x?x{HEADS}x{SIZE}xf16"


def decoder(ops, x, *state):
    """Each layer appends to its cache, and returns it, every other one transposed."""
    caches = []
    for layer in range(DEPTH):
        scale, w, cache = state[3 * layer : 3 * layer + 3]
        new = ops.reshape(ops.matmul(ops.rms_norm(x, scale, eps=1e-6), w), type=CACHE)
        keys = ops.concat(cache, new, axis=1)
        mixed = ops.reshape(ops.attention(new, keys, keys), type=f"?x{WIDTH}xf16")
        x = ops.add(x, ops.cumsum(ops.matmul(mixed, w), axis=0))
        caches.append(ops.transpose(keys, perm=[0, 2, 1, 3]) if layer % 2 else keys)
    return x, *caches


LAYER = [f"{WIDTH}xf16", f"{WIDTH}x{WIDTH}xf16", CACHE]
DECODER = trace(decoder, f"?x{WIDTH}xf16", *LAYER * DEPTH)


def shapes(rows, lengths):
    layers = ([(WIDTH,), (WIDTH, WIDTH), (1, length, HEADS, SIZE)] for length in lengths)
    return [(rows, WIDTH), *(shape for layer in layers for shape in layer)]


def calls(seed):
    """Yields the arguments' shapes as a cache grows, with some jumps, and some layers unlike the others."""
    pick, rows, length = Random(seed), 1, 0
    for _ in range(24):
        length = length + 1 if pick.random() < 0.7 else int(2 ** pick.uniform(0, 13))
        rows = rows if pick.random() < 0.8 else pick.choice([0, 1, 2, 17, 300])
        yield shapes(rows, [length + (pick.random() < 0.03) for _ in range(DEPTH)])


def described(plan):
    def launches(step):
        return [(each.variant, each.blocks, each.cluster, each.params, buffers) for each, buffers in step.launches]

    steps = [(x.name, x.place, x.lines, x.flops, x.bytes, x.choice, x.slow_path, launches(x)) for x in plan.steps]
    buffers = [each and (each.element, each.count, each.is_per_call) for each in plan.buffers]
    return steps, buffers, plan.results, plan.workspace_buffer


@pytest.fixture(autouse=True)
def any_length(monkeypatch):
    monkeypatch.setattr(replanner, "_FEWEST_INSTRUCTIONS", 0)


def test_replanning_gives_the_planners_plans(target="sm_90a"):
    planner = Planner(Recipe(DECODER).lower(target).function, CUDA_KERNELS)
    again, device, wirings = replanner.Replanner(planner), DeviceInfo(target), []
    for given in calls(target):
        layouts = [Layout(shape, contiguous_strides(shape)) for shape in given]
        plan, whole = again.plan(layouts, device), planner.plan(layouts, device)
        assert described(plan) == described(whole) and plan.workspace_bytes >= whole.workspace_bytes
        wirings.append(plan.wiring)
    assert len(set(wirings)) < len(wirings) / 2


def test_a_call_with_new_sizes_launches_what_a_new_program_would(stand_in):
    memory = stand_in.place(np.zeros(1 << 25, np.float16))
    stand_in.cupy.empty = lambda *_: memory
    program = opfuse.compile(DECODER, target="sm_90a")
    for given in list(calls(0))[:6]:
        launched, arguments = [], [memory[64 * at :][: np.prod(each)].reshape(each) for at, each in enumerate(given)]
        for each in (program, opfuse.compile(DECODER, target="sm_90a")):
            stand_in.launches.clear()
            each(*arguments)
            launched.append(list(stand_in.launches))
        assert launched[0] == launched[1]
        program._signature.describe = Mock(side_effect=AssertionError("the weights were checked again"))
    wrong = [*arguments[:-1], memory[: 3 * WIDTH].reshape((1, 3, SIZE, HEADS))]
    with pytest.raises(opfuse.OpfuseError, match=r"to be tensor<1x\?x4x64xf16>, got shape \[1, 3, 64, 4\]"):
        program(*wrong)
