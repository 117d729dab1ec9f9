"""Buffer donation: finds the value that each `{opf.donate}` argument holds after a call."""

from collections.abc import Iterator

from xdsl.dialects import func, tensor
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue, Use

from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.shapes import argument_attribute


def is_donated(value: SSAValue) -> bool:
    return argument_attribute(value, "opf.donate") is not None


def _previous_version(value: SSAValue) -> SSAValue | None:
    if not isinstance(value, OpResult):
        return None
    if isinstance(value.op, opf.ReshapeOp | opf.PutOp | launch.CopyOp):
        return value.op.operands[0]
    return value.op.body.scatter_target(value.index) if isinstance(value.op, kernel.RegionKernel) else None


def versions(value: SSAValue) -> Iterator[SSAValue]:
    """Yields the value, and then each earlier value of which it is a reshape, a copy or an update."""
    current: SSAValue | None = value
    while current is not None:
        yield current
        current = _previous_version(current)


def readers(value: SSAValue) -> Iterator[Use]:
    """Yields the uses that access the value's memory, directly or through views."""
    worklist = [value]
    while worklist:
        for use in worklist.pop().uses:
            if isinstance(use.operation, opf.ViewOp):
                worklist.append(use.operation.results[0])
            elif not isinstance(use.operation, tensor.DimOp):
                yield use


def is_update_of_donation(value: SSAValue) -> bool:
    return is_donated([*versions(value)][-1])


def updates_donation(op: Operation) -> bool:
    """Returns whether the op writes to a donated argument. That is a side effect, even if the result is unused."""
    can_update = isinstance(op, opf.PutOp) or (isinstance(op, kernel.RegionKernel) and bool(op.regions[-1].blocks))
    return can_update and any(map(is_update_of_donation, op.results))


def final_values(function: func.FuncOp) -> dict[BlockArgument, SSAValue]:
    """Maps each donated argument to its last update or, if it has none, to a result of the same type."""
    donated = [argument for argument in function.args if is_donated(argument)]
    terminator = function.get_return_op()
    if not donated or terminator is None:
        return {}
    updates = [result for op in function.body.block.ops if updates_donation(op) for result in op.results]
    final: dict[BlockArgument, SSAValue] = {}
    for value in [*updates, *reversed(terminator.operands)]:  # later entries win, so returned values take priority
        *_, origin = versions(value)
        if isinstance(origin, BlockArgument) and origin in donated:
            final[origin] = value
    for argument in donated:
        free = [value for value in terminator.operands if value not in final.values()]
        if argument not in final and (same := [value for value in free if value.type == argument.type]):
            final[argument] = same[0]
    return final
