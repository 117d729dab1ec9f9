"""What every back end needs to launch a plug-in's kernel: its code, its sizes, its operands' views and its grid."""

import json
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, cast

from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View, merge_axes
from opfuse.dialects.kernel import PluginKernelOp, PluginSpec
from opfuse.dialects.locations import location
from opfuse.dialects.plugin import DeviceCode, plugin_op
from opfuse.dialects.schema import BATCH, TensorSchema
from opfuse.dialects.shapes import Shapes
from opfuse.support.callers import raised_at
from opfuse.support.errors import OpfuseError


def device_code(op: PluginKernelOp, language: str) -> DeviceCode:
    """Returns the plug-in's kernel, or raises an error at the op."""
    definition = op.definition
    if language not in definition.kernels:
        message = f"'{definition.schema.name}' has no kernel for this target: give `{language}` to add_op"
        raise OpfuseError(f"{message} at {definition.place}", location(op))
    return definition.kernels[language]


class Grid(NamedTuple):
    blocks: int
    threads: int


@dataclass(frozen=True)
class PluginLaunch:
    """One call's operands, as the plug-in's kernel sees them.

    Every view begins with the same batch axes, `batch_shape`, and then has the axes that its schema names. Those are
    the axes of `...`, merged wherever the strides allow, so that no layout needs a copy and most have just one.
    """

    sizes: dict[str, int]  # by the schema's names
    batch_shape: tuple[int, ...]
    operands: Sequence[View]
    epilogues: Sequence[Sequence[View]]  # for each result of the op: the epilogue's inputs, and then its outputs
    grid: Grid

    @staticmethod
    def of(plan: Plan, kernel: Kernel[PluginSpec], language: str, max_threads: int) -> "PluginLaunch":
        definition, inputs = plugin_op(kernel.spec.op).DEFINITION, kernel.tensors()
        schema, attributes = definition.schema, json.loads(kernel.spec.attributes)
        inferred = schema.infer([each.shape for each in inputs[: len(schema.operands)]], attributes, Shapes())
        batch, results = cast(tuple[int, ...], inferred.batch), cast(list[tuple[int, ...]], inferred.results)

        def batched(view: View, tensor: TensorSchema) -> View:
            return view.broadcast((*batch, *view.shape[len(view.shape) - len(tensor.sizes) :]))

        groups = [[batched(view, tensor) for view, tensor in zip(inputs, schema.operands, strict=False)]]
        for epilogue, tensor, shape in zip(kernel.spec.epilogues, schema.results, results, strict=True):
            views = [*(inputs[each] for each in epilogue.inputs), *(kernel.outputs[each] for each in epilogue.outputs)]
            if not views and not definition.has_epilogue:  # nothing reads the result, but the kernel may
                views = [plan.allocate(shape, epilogue.element)]
            groups.append([batched(view.broadcast(shape), tensor) for view in views])
        merged = iter(merge_axes([view for group in groups for view in group], 0, len(batch)))
        operands, *epilogues = ([next(merged) for _ in group] for group in groups)
        sizes = {BATCH: math.prod(batch), **cast(dict[str, int], inferred.sizes)}
        grid = _grid(definition.kernels[language], schema.name, sizes | attributes, max_threads)
        batch_axes = len(operands[0].shape) - len(schema.operands[0].sizes)
        return PluginLaunch(sizes, operands[0].shape[:batch_axes], operands, epilogues, grid)


def _grid(code: DeviceCode, name: str, sizes: dict[str, int], max_threads: int) -> Grid:
    try:
        returned = code.grid(SimpleNamespace(**sizes))
    except Exception as error:
        raise OpfuseError(f"the `grid` function of '{name}' raised {raised_at(error)}") from error
    try:
        grid = Grid(*map(operator.index, returned))
    except TypeError:
        grid = None
    if grid is None or grid.blocks < 1 or not 1 <= grid.threads <= max_threads:
        wanted = f"(blocks, threads), with 1 or more blocks of 1 to {max_threads} threads"
        raise OpfuseError(f"expected the `grid` function of '{name}' to give {wanted}, got {returned!r}")
    return grid
