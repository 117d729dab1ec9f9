"""What scans.rules calls. In each function, `y` is a result of a kernel.scan."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.scan import MAX_SORTED
from opfuse.dialects.values import element, static_shape
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import kernel_of, static_domain
from opfuse.passes.elementwise.recompute import kernel_in_view
from opfuse.passes.scan import route_scan  # noqa: F401 (for the rules)
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@predicate
def sorts_short_rows(out: OpResult) -> bool:
    """Whether the rows are known to be short enough for a kernel.scan to sort, and all of each is kept."""
    op = out.op
    assert isinstance(op, opf.Ranking)
    length = static_shape(op.x)[op.sorted_axis()]
    return length is not None and length <= MAX_SORTED and (op.option("k") is None or op.option("k") == length == 1)


@builder
def scanned_in_transpose(rewrite: Rewrite, view: OpResult, y: OpResult) -> SSAValue:
    """Moves a transpose from the scan's results to its inputs, and returns what replaces `view`."""
    assert isinstance(view.op, opf.TransposeOp)
    order, options = view.op.permutation(), kernel_of(y).options()
    return kernel_in_view(rewrite, view, y, **options | {"axis": order.index(options["axis"] % len(order))})


@predicate
def scans_single_points(y: OpResult) -> bool:
    """Whether each row is one point, whose running total or sorted element is its own."""
    op = kernel_of(y)
    assert isinstance(op, kernel.ScanOp)
    is_exclusive = any(each.option("exclusive", False) for each in op.row_ops())
    return static_domain(op)[op.option("axis")] == 1 and not is_exclusive


@builder
def without_scan(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a map that does the work of a scan of single points."""
    op, body = kernel_of(y), RegionBuilder(rewrite)
    copies: dict[SSAValue, SSAValue] = {held: body.input(value, held.type) for value, held in op.body.inputs()}
    for inner in list(op.body.block.ops)[:-1]:
        if not isinstance(inner, kernel.RowOp):
            body.block.add_op(inner.clone(copies))
        else:
            copies[inner.result] = body.constant(0, element(inner.result)) if inner.gives_index else copies[inner.x]
    yielded = [copies[value] for value in op.body.yielded]
    return body.finish(kernel.MapOp, yielded, op.result_types, op.domain(rewrite.shapes), location=op.location).results
