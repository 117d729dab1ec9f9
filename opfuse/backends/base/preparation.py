"""Runs the launches that a plan made under `Plan.once`, unless another plan of the program already has."""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import TypeVar

from opfuse.backends.base.plan import Launch, Plan

Memory = TypeVar("Memory", bound=Hashable)  # a back end's handle for a buffer


def prepare(
    plan: Plan,
    memory: dict[int, Memory],
    earlier: MutableMapping[Hashable, Sequence[Memory]],
    allocate: Callable[[int], Memory],
    run: Callable[[Sequence[Launch]], None],
) -> None:
    """Adds the derived buffers to `memory`, which has the plan's other constants. `run` reads it too.

    `earlier` holds what the program's plans have derived, under the launches and the memory that it came from.
    """
    for launches in plan.preparations:
        numbers = list(dict.fromkeys(number for launch in launches for number in launch.buffers))
        new = [number for number in numbers if number not in memory]
        buffers = [buffer for number in new if (buffer := plan.buffers[number]) and buffer.is_derived]
        assert len(buffers) == len(new), "a launch under Plan.once used a buffer that is not constant"
        work = [(each.variant, each.blocks, each.params, *map(numbers.index, used)) for each, used in launches]
        key = (*work, *map(memory.get, numbers))
        made = earlier.get(key) or [allocate(buffer.element.bytes_for(buffer.count)) for buffer in buffers]
        memory.update(zip(new, made, strict=True))
        if key not in earlier:
            run(launches)
            earlier[key] = made
