"""Computes a `put` into a slice at every point of its result, so that the target is not copied first."""

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.donation import is_update_of_donation, versions
from opfuse.dialects.values import is_tensor, rank, static_shape
from opfuse.passes.common.progressions import progression_of
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@predicate
def selects_a_slice(indices: SSAValue) -> bool:
    found = progression_of(indices)
    return found is not None and (found.steps[0] > 0 or static_shape(indices) == (1,))


@predicate
def costs_a_pass(out: OpResult, x: SSAValue) -> bool:
    """Whether every element is written anyway: by a copy of x, or by a map or a reduction that could do the update too.

    A series of updates shares one copy, so its members stay scatters.
    """
    if is_update_of_donation(out) or any(isinstance(use.operation, opf.PutOp) and not use.index for use in out.uses):
        return False
    *later, origin = versions(x)
    if not all(isinstance(each.owner, opf.ReshapeOp) for each in later):
        return False
    if isinstance(producer := origin.owner, kernel.MapOp):
        return origin is x and not any(map(is_tensor, producer.body.yielded))
    if isinstance(producer, kernel.ReduceOp):
        return origin is x or _non_unit(origin) == _non_unit(x)
    return not isinstance(producer, kernel.KernelOp)


def _non_unit(x: SSAValue) -> list[int | None]:
    return [size for size in static_shape(x) if size != 1]


@builder
def selected_update(rewrite: Rewrite, out: OpResult) -> SSAValue:
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, opf.PutOp)
    positions, (count,) = progression_of(op.indices), static_shape(op.indices)
    assert positions is not None and count is not None
    at, axis, (step,) = body.coordinates(rank(op.x)), op.axis_of(op.x), positions.steps
    within = body("sub", at[axis], positions.start) if positions.start else at[axis]
    if count == 1:
        is_updated, update = body("compare", within, 0, predicate="eq"), body.read(op.updates)
    else:
        bounds = body("compare", within, 0, predicate="ge"), body("compare", within, count * step, predicate="lt")
        is_updated, at[axis] = body("and", *bounds), within
        if step > 1:
            is_updated = body("and", is_updated, body("compare", body("rem", within, step), 0, predicate="eq"))
            at[axis] = body("div", within, step)
        update = body.load(op.updates, at)
    value = body("select", is_updated, update, body.read(op.x))
    return body.finish(kernel.MapOp, [value], [out.type], rewrite.result_shape()).results[0]
