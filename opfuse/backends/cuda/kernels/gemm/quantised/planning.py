"""Plans a kernel.gemm that has a quantised factor: chooses among the main loops that can read it, and storing it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.cuda.kernels.gemm.quantised import decoding, expansion, mixed_input, mma, promoting, wgmma
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, factors_of
from opfuse.backends.cuda.kernels.gemm.quantised.products import Config, Product, products_of, with_operands
from opfuse.backends.cuda.kernels.gemm.quantised.repacking import repacked
from opfuse.backends.cuda.kernels.gemm.quantised.scaled_codes import scaled_codes
from opfuse.dialects.kernel import GemmSpec
from opfuse.support.elements import BF16, F16, F32

_PlanPlain = Callable[[Plan, Kernel[GemmSpec]], None]
_Estimates = Callable[[Plan, Sequence[Product]], Iterator[tuple[Config, float]]]
_FEW_ROWS = 64  # up to which storing B is a slow path


@dataclass(frozen=True, eq=False)
class _Stored:
    """The config that stores each B in full, and then runs an ordinary product."""

    kernel: Kernel[GemmSpec]
    factors: Mapping[int, Factor]
    plan_plain: _PlanPlain
    label: str = "stored"

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        views = {operand: expansion.stored(plan, factor) for operand, factor in self.factors.items()}
        self.plan_plain(plan, with_operands(self.kernel, views))

    def estimates(self, plan: Plan, products: Sequence[Product]) -> Iterator[tuple[Config, float]]:
        """The time is that of a whole H200, scaled to the device's multiprocessors."""
        storing = sum(map(expansion.nanoseconds, self.factors.values()))
        reading = sum(each.element.bytes_for(each.lines * each.k) for each in self.factors.values()) / 4000
        rate = (750_000 if plan.device.is_hopper else 320_000) / (8 if products[0].problem.a.element is F32 else 1)
        multiplying = sum(each.flops for each in products) / rate
        if grouped := products[0].grouped:  # whose last tiles are partial
            multiplying *= 1.15 * 128 * grouped.usual_tile_rows(128) / max(grouped.m, 1)
        yield self, 3000 + (storing + max(reading, multiplying)) * 132 / plan.device.multiprocessors


@dataclass(frozen=True)
class _Apart:
    """The config that gives each product a launch of its own."""

    configs: tuple[Config, ...]

    @property
    def label(self) -> str:
        return f"{self.configs[0].label}_apart"

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        for config, product in zip(self.configs, products, strict=True):
            config.launch(plan, [product])


def is_quantised(kernel: Kernel[GemmSpec]) -> bool:
    return bool(kernel.spec.factors) or kernel.tensors()[0].element.is_fp8


def plan_quantised(plan: Plan, kernel: Kernel[GemmSpec], plan_plain: _PlanPlain) -> None:
    """`plan_plain` plans a product of factors that are stored."""
    factors = factors_of(kernel)
    a, *b = factors.values()
    fits = kernel.spec.accumulator.compute is F32 and all(map(_fits_indices, factors.values()))
    gathers_rows = len(kernel.spec.grouping) > 1
    if fits and plan.device.is_hopper and not gathers_rows and promoting.can_multiply(a, b):
        _launch_best(plan, products_of(plan, kernel, factors), [promoting.estimates])
        return
    if a.element is F32 and all((found := scaled_codes(each)) and found.codes.element.is_fp8 for each in (a, *b)):
        factors = {operand: replace(each, element=BF16) for operand, each in factors.items()}  # as exact as FP8 needs
    a = factors.pop(0)
    factors = {operand: repacked(plan, each) if fits else each for operand, each in factors.items()}
    stored = _Stored(with_operands(kernel, {0: expansion.stored(plan, a)}), factors, plan_plain)
    may_decode = fits and a.element in (F16, BF16, F32) and a.k % 8 == 0
    if may_decode:
        products = products_of(plan, stored.kernel, factors)
        kinds: list[_Estimates] = [mma.estimates, mixed_input.estimates]
        if not kernel.spec.grouping or not any(mixed_input.estimates(plan, products)):  # these may add a launch
            kinds += [wgmma.estimates, decoding.estimates, stored.estimates]
        _launch_best(plan, products, kinds)
        return
    stored.launch(plan, [])
    if a.lines <= _FEW_ROWS and a.k:
        reason = "to be decoded in registers, it needs a rank of 4 or less, a K that 8 divides, and f16, bf16 or f32"
        plan.mark_slow(f"the product stores its quantised factor in full at each call: {reason}")


def _fits_indices(factor: Factor) -> bool:
    return 0 < factor.k < 2**30 and 0 < factor.lines < 2**30 and len(factor.shape) <= 4


def _times(plan: Plan, products: Sequence[Product], estimates: _Estimates) -> dict[Config, float]:
    """Returns one kernel's configs with their times. Products that cannot share a launch each get their best."""
    if (together := dict(estimates(plan, products))) or len(products) == 1:
        return together
    apart = [dict(estimates(plan, [each])) for each in products]
    if not all(apart):
        return {}
    best = tuple(min(times, key=times.__getitem__) for times in apart)
    return {_Apart(best): sum(min(times.values()) for times in apart)}


def _launch_best(plan: Plan, products: Sequence[Product], kinds: Sequence[_Estimates]) -> None:
    """Adds the launches that tuning found for about this many rows, or else those that the cost models prefer."""
    times = {config: time for estimates in kinds for config, time in _times(plan, products, estimates).items()}
    first, step = products[0], plan.steps[-1]
    (outer, inner, m, _), weights = first.problem.domain, sum(each.weight_bytes for each in products)
    rows = ceil_div(m, 64) * 64 if m > 64 else power_of_two(m)
    similar = f"{first.problem.name} {outer * inner} x {rows} x {first.problem.k} by {weights} bytes"
    config = plan.choose(similar, {each.label: each for each in sorted(times, key=times.__getitem__)})
    choice = step.choice
    config.launch(plan, products)
    step.choice, step.flops = choice, sum(each.flops for each in products)
    of_a = first.a.stored_bytes if first.a else first.problem.a.distinct_bytes
    step.bytes = of_a + weights + sum(each.problem.own_bytes for each in products)
