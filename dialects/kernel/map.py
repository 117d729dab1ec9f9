"""`kernel.map`: independent work at every point."""

from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
)

from opfuse.dialects.kernel.base import FreeDomainKernel
from opfuse.dialects.kernel.region_ops import (
    IndexOp,
    LoadOp,
    ScatterOp,
)


@irdl_op_definition
class MapOp(FreeDomainKernel):
    """Independent work at every point: elementwise ops, gathers and scatters."""

    name = "kernel.map"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, ScatterOp)
