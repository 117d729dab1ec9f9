"""Adds one dispatch to a plan: declares its parameters, and fits its buffers into the adapter's bindings."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opfuse.backends.base.plan import Plan, Value, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.limits import AdapterInfo, check_limit
from opfuse.backends.webgpu.linker import instance, wide_types
from opfuse.backends.webgpu.operands import Operand, moved, operands_source
from opfuse.support.elements import I32

_SPAN_ALIGNMENT = 64  # in bytes: the widest vector


class _Params(NamedTuple):
    """A view of each buffer, in the order of the bindings, and then the words of the uniform buffer."""

    buffers: Sequence[View]
    words: Sequence[int]

    def flatten(self) -> tuple[Sequence[Value], int]:
        return [*self.buffers, *self.words], 4 * len(self.words)


def adapter_of(plan: Plan) -> AdapterInfo:
    assert isinstance(plan.device, AdapterInfo)
    return plan.device


def _span(views: Iterable[View]) -> range:
    """Returns the bytes of a buffer from the first that any of these views covers to the last."""
    ends = []
    for view in views:
        reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        first, last = (view.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        ends += [first * view.element.size, (last + 1) * view.element.size] if view.count else []
    return range(min(ends, default=0) // _SPAN_ALIGNMENT * _SPAN_ALIGNMENT, ceil_div(max(ends, default=0), 16) * 16)


def _spans(operands: Mapping[str, Operand]) -> dict[int, range]:
    buffers = dict.fromkeys(each.view.buffer for each in operands.values())
    return {number: _span(x.view for x in operands.values() if x.view.buffer == number) for number in buffers}


def _within_bindings(plan: Plan, operands: dict[str, Operand]) -> tuple[dict[str, Operand], list[tuple[View, View]]]:
    """Copies the smallest buffers into shared ones until the rest can be bound.

    Returns the operands in their new places, and the copies that take the written ones back.
    """
    adapter, spans = adapter_of(plan), _spans(operands)
    groups: list[dict[int, int]] = [{}]  # for each shared buffer, where its members start
    ends, waiting = [0], sorted(spans, key=lambda number: -len(spans[number]))
    while len(waiting) + sum(map(bool, groups)) > adapter.bindings:
        subject = "even packed together, these tensors need {} buffers in one kernel"
        check_limit(subject, len(groups), "max-storage-buffers-per-shader-stage", adapter.bindings)
        size = ceil_div(len(spans[number := waiting.pop()]), _SPAN_ALIGNMENT) * _SPAN_ALIGNMENT
        if ends[-1] + size > adapter.binding_bytes:
            groups, ends = [*groups, {}], [*ends, 0]
        groups[-1][number] = ends[-1]
        ends[-1] += size

    copies_back = []
    for group, end in zip(groups, ends, strict=True):
        shared = plan.allocate([end // 4], I32).buffer if group else 0
        for number, start in group.items():
            span, own = spans[number], [name for name, each in operands.items() if each.view.buffer == number]
            old, new = (
                View(x, I32, (len(span) // 4,), (1,), at // 4) for x, at in ((number, span.start), (shared, start))
            )
            plan.copy(old, new)
            copies_back += [(new, old)] if any(operands[name].is_written for name in own) else []
            operands = operands | {name: moved(operands[name], shared, start - span.start) for name in own}
    return operands, copies_back


def _parameters(operands: Mapping[str, Operand], scalars: Mapping[str, int | float]) -> tuple[str, list[int]]:
    """Returns the declaration of the uniform buffer `p`, and its words. Addresses wrap, so strides are unsigned."""
    rank = max(len(each.view.shape) for each in operands.values())
    axes = "".join(f", size{axis}: u32, stride{axis}: u32" for axis in range(rank))
    fields = [f"@align(16) {name}: Layout" for name in operands]
    words: list[int] = []
    for each in operands.values():
        own = [each.view.offset, *(x for pair in zip(each.view.shape, each.view.strides, strict=True) for x in pair)]
        words += own + [0] * (ceil_div(1 + 2 * rank, 4) * 4 - len(own))
    for name, number in scalars.items():
        fields.append(
            f"{'@align(16) ' * (len(fields) == len(operands))}{name}: {'f32' if type(number) is float else 'u32'}"
        )
        words += struct.unpack("I", struct.pack("f", number)) if type(number) is float else [int(number)]
    lines = [f"struct Layout {{ offset: u32{axes} }}", "struct Params {", *(f"  {field}," for field in fields), "}"]
    return "\n".join([*lines, "@group(0) @binding(0) var<uniform> p: Params;"]), [word % 2**32 for word in words]


def dispatch(
    plan: Plan,
    name: str,
    file: str,
    source: str,
    *,
    groups: int,
    threads: int,
    operands: dict[str, Operand],
    scalars: Mapping[str, int | float],
    constants: Mapping[str, object],
    shared_bytes: int = 0,
) -> None:
    """Adds a dispatch of the `work` function in `file`, which names one or more in kernels/. `source` adds to them.

    `scalars` become fields of `p`, and `constants` are those of the linker.
    """
    if not groups:
        return
    adapter, spelled = adapter_of(plan), instance(THREADS=threads, **constants)
    adapter.check_types(wide_types(source) | ({"i64"} if constants.get("INDEX") == "i64" else set()))
    check_limit(
        "this needs {} bytes of workgroup memory",
        shared_bytes,
        "max-compute-workgroup-storage-size",
        adapter.shared_bytes,
    )
    check_limit("this needs {} workgroups", groups, "largest grid", 2**31)
    for span in _spans(operands).values():
        check_limit("a tensor here takes {} bytes", span.stop, "max-storage-buffer-binding-size", adapter.binding_bytes)
    operands, copies_back = _within_bindings(plan, operands)
    buffers = {each.view.buffer: each.view for each in operands.values()}
    declared, words = _parameters(operands, {"groups": groups, "zero": 0, **scalars})
    plan.launch(
        name,
        file,
        "\n".join([source, declared, operands_source(operands, list(buffers))]),
        spelled,
        blocks=groups,
        threads=threads,
        params=_Params(list(buffers.values()), words),
        shared_bytes=shared_bytes,
    )
    for source_view, target in copies_back:
        plan.copy(source_view, target)
