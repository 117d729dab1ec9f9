"""The inline pass."""

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from opfuse.dialects.locations import error_at
from opfuse.text.module import functions
from opfuse.text.verify import callees_first

MAX_OPS = 1_000_000  # inlining is exponential if each function calls the next one twice


class Inline(ModulePass):
    """Replaces each func.call with the callee's body, and drops the private functions that were called."""

    name = "inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        by_name = {function.sym_name.data: function for function in functions(op)}
        calls = {
            name: [call for call in function.body.block.ops if isinstance(call, func.CallOp)]
            for name, function in by_name.items()
        }
        callees = {name: [call.callee.root_reference.data for call in found] for name, found in calls.items()}
        order = callees_first(op)
        op_counts: dict[str, int] = {}
        for name in order:
            op_counts[name] = len(by_name[name].body.block.ops) + sum(op_counts[callee] for callee in callees[name])
            if op_counts[name] > MAX_OPS:
                raise error_at(by_name[name], f"would have more than {MAX_OPS:,} ops once its calls are inlined")
        for name in order:
            for call, callee in zip(calls[name], callees[name], strict=True):
                _inline(call, by_name[callee])
        for name in {callee for found in callees.values() for callee in found}:
            if by_name[name].sym_visibility == StringAttr("private"):
                Rewriter.erase_op(by_name[name])


def _inline(call: func.CallOp, callee: func.FuncOp) -> None:
    values: dict[SSAValue, SSAValue] = dict(zip(callee.args, call.operands, strict=True))
    *body, terminator = callee.body.block.ops
    copies = [op.clone(values) for op in body]
    Rewriter.replace_op(call, copies, [values[operand] for operand in terminator.operands])
