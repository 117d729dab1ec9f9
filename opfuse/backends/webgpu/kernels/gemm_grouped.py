"""What a grouped product adds to the dispatch of a batched one: see gemm_grouped.wgsl."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import function, held_as
from opfuse.backends.webgpu.dispatch import dispatch
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.tiling import THREADS
from opfuse.backends.webgpu.operands import Operand, bits_type
from opfuse.dialects.kernel import GemmSpec
from opfuse.support.elements import I32

_THIN_HEIGHT, _TILE_HEIGHT = 4, 64
_THIN_ROWS = 24  # in the usual group


@dataclass(frozen=True)
class Slabs:
    """A grouped product's rows, cut into slabs that each lie in one group."""

    table: View
    height: int
    domain: Domain  # of the epilogue, as [group, row, column]
    operands: dict[str, Operand]
    source: str
    groups: int

    @property
    def count(self) -> int:
        return self.table.shape[0]


def _zeroing(inputs: Sequence[View]) -> str:
    zeroed = (
        f"own.x{number} = select({bits_type(view.element.size)}(), x.x{number}, has_group);"
        for number, view in enumerate(inputs)
        if len(view.shape) == 3
    )
    return function("zeroed_by_group(x: Inputs, has_group: bool) -> Inputs", ["var own = x;", *zeroed, "return own;"])


def _gathering(rows: View, repeats: int) -> str:
    index = f"coordinate_{held_as(rows.element)}(decode_{rows.element}(picks_load(row)))"
    return function(
        "gathered_row(row: u32) -> u32",
        [f"let index = {index};", f"return select(index / {repeats}u, ~0u, index >= 1u << 31u);"],
    )


def plan_slabs(plan: Plan, kernel: Kernel[GemmSpec]) -> Slabs:
    """Adds the dispatch that finds the slabs."""
    given = {number: x for number, x in enumerate([*kernel.inputs, *kernel.outputs]) if isinstance(x, View)}
    (part,), (offsets, *rows) = kernel.spec.parts, (given[position] for position in kernel.spec.grouping)
    groups, (m, n), inputs = offsets.count - 1, kernel.outputs[0].shape, [given[position] for position in part.inputs]
    usual = ceil_div(m, max(groups, 1))
    height = min(power_of_two(usual), _THIN_HEIGHT) if usual <= _THIN_ROWS else _TILE_HEIGHT
    used = min(groups + 2, m)
    table = plan.allocate([used + (m - used) // height, 3], I32)
    dispatch(
        plan,
        "group_tiles",
        "group_tiles.wgsl",
        "",
        groups=ceil_div(table.shape[0], THREADS),
        threads=THREADS,
        operands={"offsets": Operand(offsets), "slabs": Operand(table, is_written=True)},
        scalars={"rows": m, "height": height},
        constants={},
    )
    shape = (2, m, n)  # all the groups could make too many points, and the kernel sets that coordinate itself
    views = tuple(replace(x.broadcast((groups, m, n)), shape=shape) for x in (*inputs, *kernel.outputs))
    operands = dict(zip(("slabs", "picks"), map(Operand, [table, *rows]), strict=False))
    operands |= {f"whole{number}": Operand(x) for number, x in enumerate(inputs) if len(x.shape) == 3}  # to bind it all
    source = "\n".join([_zeroing(inputs), *(_gathering(each, kernel.spec.repeats) for each in rows)])
    domain = Domain(shape, views, len(inputs), tuple(range(len(views))), keeps_axes=True)
    return Slabs(table, height, domain, operands, source, groups)
