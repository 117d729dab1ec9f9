"""Finds the results that a kernel can write straight into the donated argument that they replace."""

from collections.abc import Mapping

from xdsl.dialects import func
from xdsl.ir import BlockArgument, SSAValue

from opfuse.dialects import launch
from opfuse.dialects.donation import readers


def buffers_in_place(function: func.FuncOp, donations: Mapping[int, int]) -> dict[SSAValue, BlockArgument]:
    """Maps each launch.alloc that can be skipped to the donated argument that takes its place."""
    terminator = function.get_return_op()
    assert terminator is not None
    found: dict[SSAValue, BlockArgument] = {}
    for position, number in donations.items():
        buffer, argument = terminator.operands[position], function.args[number]
        users = (use.operation for use in buffer.uses)
        writers = [op for op in users if isinstance(op, launch.RunOp) and buffer in op.written()]
        if isinstance(buffer.owner, launch.AllocOp) and writers and all(_is_spent_by(argument, op) for op in writers):
            found.setdefault(buffer, argument)
    return found


def _is_spent_by(argument: BlockArgument, writer: launch.RunOp) -> bool:
    """Whether the writer may overwrite the argument: no later op reads it, and its own reads may alias."""
    spec, read, written = writer.spec.data, writer.read(), writer.written()
    return all(
        writer.operands[use.index] is argument and spec.may_alias(use.index, read, written)
        if use.operation is writer
        else use.operation.is_before_in_block(writer)
        for use in readers(argument)
    )
