"""Plans few_keys.cuh, the kernel for many sequences that are too short to fill a tensor-core tile."""

import math
from dataclasses import replace

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention.operands import has_whole_chunks, padded_copy
from opfuse.backends.cuda.kernels.attention.problem import Problem

_THREADS = 128
_TILE_ROWS = 64  # of the tensor-core kernels
# For each multiprocessor. Fewer tiles take those kernels less time than a thread here needs to walk the keys.
_MIN_TILES, _MIN_TILES_PER_KEY = 2, 0.6
_MAX_KEYS, _MAX_HEAD = 64, 256
_MAX_LOADED = {16: 24 << 10, 32: 96 << 10}  # by the element's bits: the bytes that one such tile's threads load
_FEATURES = 8  # for each thread


def _is_loadable(view: View) -> bool:
    return view.strides[3] == 1 or view.shape[3] == 1


def suits(plan: Plan, problem: Problem) -> bool:
    """Returns whether the kernel can run the problem, and is likely to be faster than the tensor cores."""
    q, v, rows = problem.q, problem.v, problem.q.shape[1] * problem.group
    if problem.spec.layout != "dense" or problem.spec.rope_theta or "parents" in problem.extras:
        return False
    if problem.max_keys > _MAX_KEYS or max(q.shape[3], v.shape[3]) > _MAX_HEAD or math.prod(q.shape[:3]) >= 2**31:
        return False
    tiles = q.shape[0] * problem.k.shape[2] * ceil_div(rows, _TILE_ROWS)
    loaded = min(rows, _TILE_ROWS) * problem.max_keys * q.element.bytes_for(q.shape[3] + v.shape[3])
    fewest = max(_MIN_TILES, _MIN_TILES_PER_KEY * problem.max_keys) * plan.device.multiprocessors
    return tiles >= fewest and loaded <= _MAX_LOADED[q.element.bits]


def launch(plan: Plan, problem: Problem) -> None:
    q, k, v = (view if _is_loadable(view) else padded_copy(plan, view) for view in (problem.q, problem.k, problem.v))
    size = q.element.size
    widths = (each for each in (16, 8, 4) if all(has_whole_chunks(view, each) for view in (q, k, v, problem.out)))
    width = max(next(widths, size) // size, 1)
    vectors = [ceil_div(view.shape[3], width) for view in (q, v)]
    lanes = min(power_of_two(ceil_div(max(vectors), min(_FEATURES // width, 4))), 32)
    plan.launch(
        f"{problem.kernel.name}_few_keys",
        "kernels/attention/few_keys.cuh",
        problem.kernel.source,
        instance("FewKeysAttention", "Spec", lanes, width, *(ceil_div(count, lanes) for count in vectors)),
        blocks=ceil_div(math.prod(q.shape[:3]) * lanes, _THREADS),
        threads=_THREADS,
        params=replace(problem, q=q, k=k, v=v).params(),
        is_tuned=True,
    )
