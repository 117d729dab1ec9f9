"""`kernel.sort` and `kernel.sample`."""

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
)

from opfuse.dialects.opf.scans import Ranking, Sampling


@irdl_op_definition
class SortOp(Ranking):
    name = "kernel.sort"
    axis = prop_def(IntegerAttr)
    descending = opt_prop_def(UnitAttr)
    k = opt_prop_def(IntegerAttr)


@irdl_op_definition
class SampleOp(Sampling):
    name = "kernel.sample"
