"""Fuses the gathers around a grouped kernel.gemm: that of A's rows, and those of its epilogue's inputs."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import rank, splat, static_shape
from opfuse.passes.common.absorb import absorb
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.experts.permutations import is_order, repeated_order, sort_of
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _gemm(y: SSAValue) -> kernel.GemmOp:
    assert isinstance(y.owner, kernel.GemmOp)
    return y.owner


@predicate
def may_gather(out: OpResult, x: SSAValue, indices: SSAValue) -> bool:
    op = _gemm(out)
    return op.grouped is not None and op.repeats is None and (rank(x), rank(indices)) == (2, 1)


def _before_repeats(x: SSAValue) -> tuple[SSAValue, int] | None:
    """Returns a tensor of shape [rows, 1, columns] and k, if x has each of its rows k times in a row."""
    spread = x.owner.x.owner if isinstance(x.owner, opf.ReshapeOp) else None
    if not isinstance(spread, opf.BroadcastOp) or (rank(spread.x), rank(spread.result)) != (3, 3):
        return None
    (rows, one, columns), (all_rows, repeats, _), (_, width) = traced_shapes(spread.x, spread.result, x)
    return (spread.x, repeats) if (rows, one, columns) == (all_rows, 1, width) and isinstance(repeats, int) else None


@builder
def gathering(rewrite: Rewrite, out: OpResult, x: SSAValue, indices: SSAValue) -> Sequence[SSAValue]:
    op, (indices, repeats) = _gemm(out), repeated_order(indices) or (indices, 1)
    if repeats == 1 and is_order(indices) and (found := _before_repeats(x)) is not None and found[1] > 0:
        x, repeats = rewrite.reshape(found[0], rewrite.shapes[found[0]][::2]), found[1]
    main = op.main_operand_count()
    operands, regions = [x, *op.operands[1:main], indices, *op.operands[main:]], (each.clone() for each in op.regions)
    fused = op.of(operands, op.result_types, *regions, **op.properties, repeats=repeats)
    return rewrite.insert(fused, op.location).results


@predicate
def picks_by_group(y: OpResult, picked: SSAValue, table: SSAValue, ids: SSAValue) -> bool:
    """Whether each of the picked rows is the table's row for the group that has that row of the product."""
    op, sort = _gemm(y), sort_of(ids, "values")
    if op.grouped is None or sort is None or op.grouping[0] is not sort.offsets or picked in op.factors:
        return False
    has_its_rows = traced_shapes(picked)[0][0] == traced_shapes(y)[0][0]
    is_by_group = rank(table) == 2 and static_shape(table)[0] == sort.option("groups")
    return has_its_rows and is_by_group and splat(table) is None  # a region would hold a splat as a constant


@builder
def absorbed_by_group(rewrite: Rewrite, out: OpResult, y: OpResult, picked: SSAValue, table: SSAValue) -> SSAValue:
    """Moves the op into the epilogue, which then reads the table in place of the rows picked from it."""
    groups, columns = rewrite.shapes[table]
    by_group = rewrite.reshape(table, (groups, 1, columns))
    result = absorb(rewrite, out, y)
    op = _gemm(result)
    op.operands = [by_group if each is picked else each for each in op.operands]
    return result


def has_group(body: RegionBuilder, offsets: SSAValue) -> SSAValue:
    """Returns, in a grouped product's epilogue, whether the row is in a group. If so, its group ends after 0."""
    rewrite = body.rewrite
    ends = rewrite.op(opf.SliceOp, offsets, axis=0, start=1)
    return body("compare", body.read(rewrite.reshape(ends, (rewrite.shapes[ends][0], 1, 1))), 0, predicate="gt")
