"""Plans the launches that spread a scatter's frequent rows over many blocks: see frequent_rows.cuh."""

from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I64

SAMPLES = 1024  # and so the most spare rows
_HEADER = "kernels/scatter/frequent_rows.cuh"
_FOUND_BYTES = 34824  # sizeof(FrequentRows)


class FindFrequentParams(Struct):
    indices: Annotated[View, "const u8*"]
    batch_stride: int  # in bytes, as is the next
    stride: int
    length: int
    rows: int  # of the result
    found: Annotated[View, "FrequentRows*"]


class AddSpareRowsParams(Struct):
    found: Annotated[View, "const FrequentRows*"]
    spare: Annotated[View, "const C*"]  # [batches, SAMPLES, columns]
    out: Annotated[Operand, "Operand<3>"]
    strips: Divisor  # of 32 columns
    blocks: Divisor  # for each batch


def plan_find_frequent(plan: Plan, scatter: Scatter) -> View:
    """Returns a FrequentRows for each batch."""
    indices, (batches, length, _) = scatter.distinct_indices, scatter.sizes
    batch_stride, stride = (each * indices.element.size for each in indices.strides[:2])
    found = plan.allocate([batches, _FOUND_BYTES // I64.size], I64)
    plan.launch(
        f"{scatter.name}_frequent_rows",
        _HEADER,
        "",
        instance("FindFrequentRows", indices.element),
        blocks=batches,
        threads=SAMPLES,
        params=FindFrequentParams(
            indices=indices, batch_stride=batch_stride, stride=stride, length=length, rows=scatter.rows, found=found
        ),
    )
    return found


def plan_add_spare_rows(plan: Plan, scatter: Scatter, found: View, spare: View) -> None:
    batches, _, columns = scatter.sizes
    blocks = ceil_div(plan.device.multiprocessors, batches)
    plan.launch(
        f"{scatter.name}_spare_rows",
        _HEADER,
        scatter.source,
        instance("AddSpareRows", "Spec"),
        blocks=batches * blocks,
        threads=512,
        params=AddSpareRowsParams(
            found=found,
            spare=spare,
            out=Operand.of(scatter.out, 3),
            strips=Divisor.of(ceil_div(columns, 32)),
            blocks=Divisor.of(blocks),
        ),
    )
