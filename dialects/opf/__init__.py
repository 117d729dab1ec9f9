"""The `opf` dialect: the tensor ops that users write. docs/dialect.md gives their meanings."""

from xdsl.ir import Dialect

from opfuse.dialects.opf.attention import Attention, AttentionOp, PagedAttentionOp, VarlenAttentionOp
from opfuse.dialects.opf.elementwise import TABLE_OPS, CastOp, ElementwiseOp, TableOp
from opfuse.dialects.opf.grouped import GroupedMatmulOp
from opfuse.dialects.opf.layers import LayerNormOp, MatmulOp, NormOp, ReduceOp, RmsNormOp, RopeOp, SoftmaxOp
from opfuse.dialects.opf.movement import (
    BroadcastOp,
    ConcatOp,
    IotaOp,
    PutOp,
    ReshapeOp,
    ScatterReduceOp,
    ScatterReduction,
    SliceOp,
    TakeAlongOp,
    TakeOp,
    TransposeOp,
    ViewOp,
)
from opfuse.dialects.opf.quantised import DequantizeOp, UnpackOp
from opfuse.dialects.opf.scans import (
    CummaxOp,
    CumminOp,
    CumprodOp,
    CumsumOp,
    Indexed,
    Ranking,
    RunningExtreme,
    SampleOp,
    Sampling,
    Scan,
    SortOp,
    TopkOp,
)
from opfuse.dialects.opf.windows import ReduceWindowOp

OPF = Dialect(
    "opf",
    [
        *TABLE_OPS.values(),
        *(CastOp, UnpackOp, DequantizeOp),
        *(ReshapeOp, BroadcastOp, TransposeOp, SliceOp, ConcatOp, IotaOp, TakeOp, TakeAlongOp, PutOp, ScatterReduceOp),
        *(MatmulOp, GroupedMatmulOp, ReduceOp, ReduceWindowOp, SoftmaxOp, RmsNormOp, LayerNormOp, RopeOp),
        *(CumsumOp, CumprodOp, CummaxOp, CumminOp, SortOp, TopkOp, SampleOp),
        *(AttentionOp, VarlenAttentionOp, PagedAttentionOp),
    ],
)
