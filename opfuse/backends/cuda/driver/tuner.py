"""Times the options for one step on the GPU, and remembers the fastest on disk."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from opfuse.backends.base.plan import Plan, Step
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.discovery import gpu
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.backends.cuda.driver.timing import time_steps
from opfuse.runtime import cache
from opfuse.runtime.arrays import Argument
from opfuse.support.version import VERSION

_MOST_OPTIONS = 10  # the cost model's best candidates; the rest are far slower
_EVICTED_BYTES = 128 << 20  # in a real program the weights come from memory, not from L2


def tunings_to_try(plan: Plan) -> Iterator[dict[str, str]]:
    """Yields tunings that between them take every option that the tuner would time for the plan, but the first."""
    choices = {step.choice for step in plan.steps if step.choice is not None}
    for rank in range(1, _MOST_OPTIONS):
        if tuning := {each.problem: each.options[rank] for each in choices if rank < len(each.options)}:
            yield tuning


def fastest_option(
    step: Step, plan_with: Callable[[Mapping[str, str]], Plan], arguments: Sequence[Argument], loaded: LoadedPlan
) -> str:
    """Returns the name of the step's fastest option. The step runs alone, and changes no argument."""
    assert step.choice is not None
    problem, options = step.choice.problem, step.choice.options[:_MOST_OPTIONS]
    target, device = loaded.plan.device.target, loaded.device
    key = repr(("tuning", VERSION, gpu(device).name, target, loaded.context.multiprocessors, problem))
    if (remembered := cache.read(key)) is not None:
        return remembered.decode()
    if len(options) == 1:
        return options[0]

    from rich.console import Console
    from rich.progress import track

    plans = {option: plan_with({problem: option}) for option in options}
    for plan in plans.values():
        plan.steps = [other for other in plan.steps if other.choice == step.choice][:1]
    variants = [launch.variant for plan in plans.values() for launch in plan.launches]
    launcher.load(variants, loaded.context, gpu(device).architecture_for(target))  # all at once, in parallel
    console, seconds = Console(stderr=True), {}
    for option in track(
        options, f"tuning {step.name}", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            ((_, seconds[option]),) = time_steps(loaded.with_plan(plans[option]), arguments, _EVICTED_BYTES)
        except MemoryError:  # such as for a copy of a donated pool; the call itself may well fit
            return options[0]
    best = min(options, key=seconds.__getitem__)
    cache.write(key, best.encode())
    return best
