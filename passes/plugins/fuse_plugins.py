"""The fuse-plugins pass."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.plugin import PLUGIN_OPS, PluginOp
from opfuse.dialects.values import element, is_tensor
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS, inline_elementwise, only_user
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.predicates import same_shape
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _kernel(value: OpResult) -> kernel.PluginKernelOp:
    assert isinstance(value.op, kernel.PluginKernelOp)
    return value.op


@builder
def plugin_kernel(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Inserts a kernel.plugin whose epilogue yields the results unchanged, and returns them."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, PluginOp)
    schemas = zip(op.results, op.DEFINITION.schema.results, strict=True)
    given = [body.argument(element(result).type, schema.name) for result, schema in schemas]
    attributes = {"op": op.name, "with": DictionaryAttr(op.properties) if op.properties else None}
    return body.finish(kernel.PluginKernelOp, given, op.result_types, None, op.operands, None, **attributes).results


@predicate
def takes_epilogue(y: OpResult) -> bool:
    return _kernel(y).definition.has_epilogue


@predicate
def joins_results(out: OpResult, y: OpResult) -> bool:
    """Whether `out` reads values that come from different results of y's plug-in, which are stored separately."""
    op = _kernel(y)
    return len({op.source_of(each.index) for each in op.results if each in out.op.operands}) > 1


@predicate
def is_computed_once_in(out: OpResult, z: OpResult) -> bool:
    """Whether the epilogue of `out` is z's only reader, reads each element once, and has room for z's op."""
    op = _kernel(out)
    readers = [each for each in op.epilogues() if any(op.operands[position] is z for position in each.inputs)]
    if z in op.main_operands() or not only_user(out, z) or len(readers) != 1:
        return False
    if not all(map(is_tensor, z.op.operands)):  # an epilogue takes no index
        return False
    has_room = len(op.body.arguments) + len(z.op.operands) <= MAX_INPUTS and len(op.body.block.ops) < MAX_REGION_OPS
    return has_room and same_shape(op.results[readers[0].outputs[0]], z)


@builder
def with_input_inlined(rewrite: Rewrite, out: OpResult, z: OpResult) -> Sequence[SSAValue]:
    """Inserts a copy of the kernel of `out` whose epilogue computes z itself, and returns its results."""
    op, body = _kernel(out), RegionBuilder(rewrite)
    given = [body.argument(each.type, each.name_hint) for each in op.epilogue.given]
    inlined = inline_elementwise(body, z.op, {})
    assert isinstance(inlined, OpResult)
    inlined.op.location = z.op.location
    yielded = body.include(op.epilogue, given, {z: inlined})
    return body.finish(
        type(op), yielded, op.result_types, None, op.main_operands(), op.location, **op.properties
    ).results


class FusePlugins(RulePass):
    """Makes each op of a plug-in a kernel.plugin, and fuses the ops that follow it into the kernel's epilogue."""

    name = "fuse-plugins"
    RULES = ("fuse_plugins.rules",)

    def run(self, function: func.FuncOp) -> None:
        if PLUGIN_OPS:
            super().run(function)
