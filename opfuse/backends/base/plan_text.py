"""Prints a plan, for `opfuse-opt --emit plan`. docs/interface.md describes the format, which lit tests match."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.scratch import lay_out_scratch
from opfuse.backends.base.views import View
from opfuse.support.elements import Element


def tensor_text(shape: Sequence[int], of: Element) -> str:
    return "x".join([*map(str, shape), of.name])


def plan_lines(plan: Plan, argument_names: Sequence[str]) -> Iterator[str]:
    """Yields a line for each buffer that the plan allocates, then its steps and launches, then its results."""
    offsets, scratch_bytes = lay_out_scratch(plan)
    returned = {view.buffer for view in plan.results if isinstance(view, View)}
    used = returned | {number for launch in plan.launches for number in launch.buffers}
    names = dict(enumerate(f"%{name}" for name in argument_names))
    counts: Counter[str] = Counter()
    for number, buffer in enumerate(plan.buffers):
        if number == plan.workspace_buffer:
            names[number] = "workspace"
        elif buffer is not None and number in used:
            kind = "result" if number in returned else "scratch" if number in offsets else "constant"
            names[number] = f"{kind}{counts[kind]}"
            counts[kind] += 1
            offset = f" offset={offsets[number]}" if number in offsets else ""
            size = buffer.element.bytes_for(buffer.count)
            yield f"buffer {names[number]}: {tensor_text([buffer.count], buffer.element)} bytes={size}{offset}"
    yield f"memory scratch={scratch_bytes} workspace={plan.workspace_bytes}"
    for step in plan.steps:
        lines = step.lines or ([step.place.line] if step.place else [])
        yield f"step {step.name}" + (f" lines={','.join(map(str, lines))}" if lines else "")
        if step.slow_path:
            yield f"  slow {step.slow_path}"
        for config, buffers in step.launches:
            variant = config.variant
            sizes = f"grid={config.blocks} cluster={config.cluster} threads={variant.threads}"
            yield f"  launch {variant.name} {sizes} shared={variant.shared_bytes}" + " specialised" * bool(
                variant.built_in
            )
            yield f"    variant {variant.instance}"
            yield f"    buffers {', '.join(names[number] for number in sorted(buffers))}"
    results = (
        f"{names[each.buffer]}: {tensor_text(each.shape, each.element)}" if isinstance(each, View) else str(each)
        for each in plan.results
    )
    yield f"return {', '.join(results)}".rstrip()
