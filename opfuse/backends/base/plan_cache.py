"""Plans one launch.run, and caches the plan by the layouts of its operands.

A model's layers repeat, and from one token to the next only the kernels that read the KV cache see new sizes.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.base.plan import Kernel, Plan, Step
from opfuse.backends.base.views import View
from opfuse.dialects import launch
from opfuse.dialects.symbols import lookup_symbol

_KEPT_PLANS = 64
_LAYOUT = attrgetter("element", "shape", "strides", "offset", "misalignment", "is_constant")


class KernelPlanner:
    """Plans every launch.run that has the same attributes as the given one."""

    def __init__(self, op: launch.RunOp, library: KernelLibrary) -> None:
        source = lookup_symbol(op, op.kernel)
        assert isinstance(source, launch.SourceOp)
        self._name, self._source, self._spec = source.sym_name.data, source.text, op.spec.data
        self._family, self._copy, self._outputs = library.family_of(self._spec, op), library.copy, op.option("outputs")
        self._planned = lru_cache(maxsize=_KEPT_PLANS)(self._plan_alone)

    def add_to(self, plan: Plan, operands: Sequence[View | int]) -> None:
        """Adds the kernel's buffers and launches to the plan's last step."""
        numbers: dict[int, int] = {}
        described = tuple(
            (numbers.setdefault(x.buffer, len(numbers)), *_LAYOUT(x)) if isinstance(x, View) else x for x in operands
        )
        alone = self._planned(described, len(numbers), plan.device, plan.is_behind_kernel, tuple(plan.tuning.items()))
        plan.include(alone, list(numbers))

    def _plan_alone(
        self,
        described: Sequence[Any],
        buffers: int,
        device: DeviceInfo,
        is_behind: bool,
        tuning: Sequence[tuple[str, str]],
    ) -> Plan:
        operands = [each if isinstance(each, int) else View(*each) for each in described]
        outputs = [view for view in operands[-self._outputs :] if isinstance(view, View)]
        kernel = Kernel(self._name, self._source, self._spec, operands[: -self._outputs], outputs)
        plan = Plan(device, self._copy, dict(tuning))
        plan.buffers, plan.is_behind_kernel = [None] * buffers, is_behind
        plan.steps.append(
            Step(self._name, None, bytes=sum(view.distinct_bytes for view in (*kernel.tensors(), *outputs)))
        )
        if any(view.count for view in outputs):
            self._family.plan(plan, kernel)
        return plan
