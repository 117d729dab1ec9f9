"""Plans the products that are not for the 16-bit tensor-core kernels: f32, f64, integers, and very small ones."""

from collections.abc import Sequence

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.gemm import direct, emulated, reduction, tiled
from opfuse.backends.cuda.kernels.gemm.direct import Direct
from opfuse.backends.cuda.kernels.gemm.emulated import Emulated
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiled import Tiled
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import Kind

Config = Direct | Tiled | Emulated


def beats_tensor_core_kernels(problem: Problem, device: DeviceInfo) -> bool:
    """Whether the matrices would leave those kernels' tiles mostly empty, or are not worth the copy that they need."""
    m, n, k = *problem.domain[2:], problem.k
    loads_a, loads_b = _is_loadable(problem.a), all(map(_is_loadable, problem.b))
    if problem.a.element.kind is Kind.FLOAT and ((m <= 32 and not loads_b) or (n <= 32 and not loads_a)):
        return True  # the larger operand is read only once
    if n <= 4 or max(m, n) <= 8 or m * n * k <= 64**3 or (problem.a.element.size == 2 and k < (32 if n <= 256 else 16)):
        return True
    if problem.a.element.size != 2 or (loads_a and loads_b and n % 8 == 0):
        return False
    if not device.is_hopper or min(m, n) <= 32 or problem.mixing:
        return m * n * k <= 256**3 and not (loads_a and loads_b)
    return min(estimates(problem, device).values()) < _nanoseconds_if_odd(problem, device)


def _nanoseconds_if_odd(problem: Problem, device: DeviceInfo) -> float:
    """Returns the time of Hopper's GEMM, with its copies, on a 16-bit product that does not suit TMA.

    It is a least-squares fit to times on an H200, on the scale of the tiled GEMM's model.
    """
    outer, inner, m, n = problem.domain
    copied = [view.distinct_bytes for view in (problem.a, *problem.b) if not (_is_loadable(view) or view.is_constant)]
    direct_inputs = sum(all(view.strides[2:]) and not TensorMap.can_address(view) for view in problem.inputs)
    blocks = outer * inner * ceil_div(m, 64) * ceil_div(n, 64)  # of 64 x 64
    for_a_block = 260 + 69 * ceil_div(problem.k, 64) * len(problem.b) + 340 * (n % 8 > 0) + 420 * direct_inputs
    return 2500 + 1500 * len(copied) + sum(copied) / 1100 + blocks * for_a_block / device.multiprocessors


def _is_loadable(operand: View) -> bool:
    """Whether the tensor-core kernels can load A or B without a copy."""
    view = operand.unbroadcast(2)
    return TensorMap.can_address(view) or (view.element.size == 2 and TensorMap.can_address(view.transposed()))


def estimates(problem: Problem, device: DeviceInfo) -> dict[Config, float]:
    """Returns the configs that can run the problem, each with its estimated time in nanoseconds."""
    if direct.suits(problem):
        return dict(direct.estimates(problem, device))
    if problem.k <= 16:  # the emulated GEMM would pad it to 64
        return dict(tiled.estimates(problem, device))
    return {**dict(tiled.estimates(problem, device)), **dict(emulated.estimates([problem], device))}


def plan_products(plan: Plan, problems: Sequence[Problem]) -> None:
    """Adds the launches for the problems of one op."""
    times = [estimates(problem, plan.device) for problem in problems]
    together = dict(emulated.estimates(problems, plan.device)) if len(problems) > 1 else {}
    if together and min(together.values()) < sum(min(each.values()) for each in times):
        min(together, key=together.__getitem__).launch(plan, *problems)
        return
    unfinished = []
    for problem, own_times in zip(problems, times, strict=True):
        config = _choose(plan, problem, own_times)
        can_mix = config.can_mix(problem) if isinstance(config, Emulated) else not problem.mixing
        if config.splits == 1 and can_mix:
            config.launch(plan, problem)
        else:
            product = reduction.without_epilogue(plan, problem, config.splits)
            config.launch(plan, product)
            unfinished.append((problem, product.outputs, config.splits))
    if unfinished:
        reduction.launch_together(plan, unfinished)


def _choose(plan: Plan, problem: Problem, times: dict[Config, float]) -> Config:
    """Returns the config that tuning found for about this many rows, or else the one that the cost models prefer."""
    outer, inner, m, n = problem.domain
    similar = f"{problem.name} {problem.a.element} {outer * inner} x {power_of_two(m)} x {n} x {problem.k}"
    return plan.choose(similar, {repr(config): config for config in sorted(times, key=times.__getitem__)})
