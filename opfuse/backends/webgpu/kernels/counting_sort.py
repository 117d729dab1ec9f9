"""Plans kernel.counting_sort."""

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.webgpu.codegen import function, held_as
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.operands import Operand, bits_type
from opfuse.dialects.kernel import CountingSortOp, CountingSortSpec
from opfuse.dialects.values import element

_THREADS = 128


def counting_sort_source(op: CountingSortOp) -> str:
    size = element(op.order).size
    bits = "vec2u(position, 0u)" if size == 8 else "position"
    return function(f"position_bits(position: u32) -> {bits_type(size)}", [f"return {bits};"], op)


def plan_counting_sort(plan: Plan, kernel: Kernel[CountingSortSpec]) -> None:
    (ids,), names = kernel.tensors(), ("values", "order", "inverse", "offsets")
    adapter_of(plan).check_turns(8 * (ceil_div(ids.count, _THREADS) + _THREADS))
    outputs = {name: Operand(view, is_written=True) for name, view in zip(names, kernel.outputs, strict=True)}
    dispatch(
        plan,
        "counting_sort",
        "counting_sort.wgsl",
        kernel.source,
        groups=kernel.outputs[-1].count + 1,
        threads=_THREADS,
        operands={"ids": Operand(ids), **outputs},
        scalars={},
        constants={"ID": ids.element, "KEY": held_as(ids.element)},
        shared_bytes=16 * (_THREADS + 1),
    )


COUNTING_SORT = Family(CountingSortSpec, counting_sort_source, plan_counting_sort)
