"""Plans the launch of kernel.attention: chooses among its kernels."""

import math

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention import ampere, few_keys, hopper, short_decode
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.backends.cuda.kernels.attention.source import attention_source
from opfuse.dialects.kernel.attention import AttentionSpec
from opfuse.support.elements import F64

_SIMT_THREADS = 128


def plan_attention(plan: Plan, kernel: Kernel[AttentionSpec]) -> None:
    problem = Problem.of(kernel)
    plan.steps[-1].flops = problem.flops()
    if problem.spec.layout == "paged":  # only the device knows how much of the pool is read
        plan.steps[-1].bytes = None
    if not problem.k.count or not problem.v.count:
        _launch_simt(plan, problem)
    elif problem.q.element is F64:
        plan.mark_slow("attention in f64 has no tensor-core kernel")
        _launch_simt(plan, problem)
    elif few_keys.suits(plan, problem):
        few_keys.launch(plan, problem)
    elif short_tiling := short_decode.choose_tiling(plan, problem):
        short_decode.launch(plan, problem, short_tiling)
    elif hopper_tiling := hopper.choose_tiling(plan, problem):
        hopper.launch(plan, problem, hopper_tiling)
    elif ampere_tiling := ampere.choose_tiling(plan, problem):
        ampere.launch(plan, problem, ampere_tiling)
    else:
        head = max(problem.q.shape[3], problem.v.shape[3])
        plan.mark_slow(f"attention with a head size of {head} in {problem.q.element} has no tensor-core kernel")
        _launch_simt(plan, problem)


def _launch_simt(plan: Plan, problem: Problem) -> None:
    plan.launch(
        f"{problem.kernel.name}_simt",
        "kernels/attention/attention_simt.cuh",
        problem.kernel.source,
        instance("SimtAttention", "Spec"),
        blocks=ceil_div(math.prod(problem.q.shape[:3]) * 32, _SIMT_THREADS),
        threads=_SIMT_THREADS,
        params=problem.params(),
    )


ATTENTION = Family(AttentionSpec, attention_source, plan_attention)
