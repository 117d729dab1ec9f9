"""Plans one launch.run, and caches the plan by the layouts of its operands.

A model's layers repeat, and from one token to the next only the kernels that read the KV cache see new sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.base.plan import Kernel, Plan, Step
from opfuse.backends.base.views import View
from opfuse.dialects import launch
from opfuse.dialects.symbols import lookup_symbol

_KEPT_PLANS = 512
_LAYOUT = attrgetter("element", "shape", "strides", "offset", "misalignment", "is_constant")


class Planned(NamedTuple):
    """A kernel that has been added to a plan."""

    planner: KernelPlanner
    operands: Sequence[View | int]
    step: Step
    was_behind: bool  # whether anything had been launched before it

    def writes(self, operand: View | int) -> bool:
        outputs = self.operands[-self.planner.outputs :]
        return isinstance(operand, View) and any(isinstance(x, View) and x.buffer == operand.buffer for x in outputs)


class KernelPlanner:
    """Plans every launch.run that has the same attributes as the given one."""

    def __init__(self, op: launch.RunOp, library: KernelLibrary) -> None:
        source = lookup_symbol(op, op.kernel)
        assert isinstance(source, launch.SourceOp)
        self._name, self._source, self._spec = source.sym_name.data, source.text, op.spec.data
        self._family, self._copy, self.outputs = library.family_of(self._spec, op), library.copy, op.option("outputs")
        # It may absorb a kernel that writes one of these operands.
        self.absorbing = self._spec.sources_of_first() if self._family.plan_with_producer else ()
        self._planned = lru_cache(maxsize=_KEPT_PLANS)(self._plan_alone)

    def add_to(self, plan: Plan, operands: Sequence[View | int], producer: Planned | None) -> Planned | None:
        """Adds the kernel's buffers and launches to the plan's last step. Returns what the next kernel may absorb.

        If one launch can do the work of the `producer` too, that kernel's launches are dropped.
        """
        step, was_behind = plan.steps[-1], plan.is_behind_kernel
        is_absorbed = producer is not None and self._absorb(plan, operands, producer)
        if not is_absorbed:
            plan.include(*self._cached(plan, operands, None, was_behind))
        plan.unwritten.difference_update(view.buffer for view in self._kernel(operands).outputs)
        return None if is_absorbed else Planned(self, operands, step, was_behind)

    def _absorb(self, plan: Plan, operands: Sequence[View | int], producer: Planned) -> bool:
        if not any(producer.writes(operands[each]) for each in self.absorbing):
            return False
        if next((step for step in reversed(plan.steps) if step.launches), None) is not producer.step:
            return False
        together, buffers = self._cached(plan, [*producer.operands, *operands], producer, producer.was_behind)
        if not together.launches:
            return False
        plan.include(together, buffers)
        plan.steps[-1].lines = sorted({*producer.step.lines, *plan.steps[-1].lines})
        producer.step.launches = []
        return True

    def _cached(
        self, plan: Plan, operands: Sequence[View | int], producer: Planned | None, is_behind: bool
    ) -> tuple[Plan, list[int]]:
        """Returns a plan for this kernel alone, and the number in `plan` of each of its first buffers."""
        numbers: dict[int, int] = {}
        described = tuple(
            (numbers.setdefault(x.buffer, len(numbers)), *_LAYOUT(x)) if isinstance(x, View) else x for x in operands
        )
        unwritten = tuple([number in plan.unwritten for number in numbers])
        before = producer and (producer.planner, len(producer.operands))
        alone = self._planned(described, unwritten, before, plan.device, is_behind, tuple(plan.tuning.items()))
        return alone, list(numbers)

    def _kernel(self, operands: Sequence[View | int]) -> Kernel[Any]:
        outputs = [view for view in operands[-self.outputs :] if isinstance(view, View)]
        return Kernel(self._name, self._source, self._spec, operands[: -self.outputs], outputs)

    def _plan_alone(
        self,
        described: Sequence[Any],
        unwritten: Sequence[bool],
        before: tuple[KernelPlanner, int] | None,
        device: DeviceInfo,
        is_behind: bool,
        tuning: Sequence[tuple[str, str]],
    ) -> Plan:
        operands = [each if isinstance(each, int) else View(*each) for each in described]
        kernel = self._kernel(operands[before[1] if before else 0 :])
        plan = Plan(device, self._copy, dict(tuning))
        plan.buffers, plan.is_behind_kernel = [None] * len(unwritten), is_behind
        plan.unwritten = {number for number, holds in enumerate(unwritten) if holds}
        plan.steps.append(
            Step(self._name, None, bytes=sum(view.distinct_bytes for view in (*kernel.tensors(), *kernel.outputs)))
        )
        if not any(view.count for view in kernel.outputs):
            return plan
        if before and self._family.plan_with_producer:
            self._family.plan_with_producer(plan, before[0]._kernel(operands[: before[1]]), kernel)
        else:
            self._family.plan(plan, kernel)
        return plan
