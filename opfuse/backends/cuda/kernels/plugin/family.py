"""Wraps a plug-in's CUDA kernel: writes the `Args` that it receives, and plans its launch."""

import re
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.plugin import PluginLaunch, device_code
from opfuse.backends.cuda.codegen import BodyWriter, instance, literal, struct
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import PluginKernelOp, PluginSpec
from opfuse.dialects.schema import BATCH, TensorSchema
from opfuse.dialects.values import element
from opfuse.support.elements import F32, F64, I1, I64, Element

_MAX_THREADS = 1024


class PluginParams(Struct):
    operands: Annotated[Sequence[Operand], "Operand<RANK>[OPERANDS]"]
    sizes: Annotated[Sequence[int], "i64[SIZES]"]


def _tensor_type(template: str, tensor: TensorSchema, of: Element, *more: str) -> str:
    where = instance("plugin::Coordinates", "BATCH_AXES", tensor.is_batched, len(tensor.sizes))
    return instance(f"plugin::{template}", of, where, "RANK", *more)


def _attributes(op: PluginKernelOp) -> list[str]:
    """Returns the op's attributes as constants. A float is an f32, unless the op works on f64."""
    is_double = any(element(each) is F64 for each in (*op.main_operands(), *op.epilogue.given))
    types = {int: I64, bool: I1, float: F64 if is_double else F32}
    return [
        f"static constexpr {types[type(value)]} {name} = {literal(value, types[type(value)])};"
        for name, value in op.plugin_attributes().items()
    ]


def plugin_source(op: PluginKernelOp) -> str:
    """Returns the epilogues, `Args` and the plug-in's own code. The plan defines BATCH_AXES and RANK before them."""
    code, schema, region = device_code(op, "cuda").source, op.definition.schema, op.epilogue
    bodies, fields, values = [], [], list[str]()
    for tensor, operand in zip(schema.operands, op.main_operands(), strict=True):
        fields.append(f"{_tensor_type('Tensor', tensor, element(operand))} {tensor.name};")
        values.append(f"{{operands[{len(values)}]}}")
    first = len(values)
    for tensor, epilogue, given in zip(schema.results, op.epilogues(), region.given, strict=True):
        if op.definition.has_epilogue:
            inputs = [each for each in region.arguments if region.position_of(each) in epilogue.inputs]
            writer, body = BodyWriter(region, inputs, epilogue.outputs, [given]), f"Epilogue{given.index}"
            bodies.append(struct(body, op, writer.types() + writer.apply()))
            fields.append(f"{_tensor_type('FusedResult', tensor, epilogue.element, body)} {tensor.name};")
            values.append(f"{{operands + {first}}}")
            first += len(epilogue.inputs) + len(epilogue.outputs)
        else:
            fields.append(f"{_tensor_type('Result', tensor, epilogue.element)} {tensor.name};")
            values.append(f"{{{{operands[{first}]}}}}")
            first += 1
    sizes = [BATCH, *schema.size_names]
    values += [f"sizes[{number}]" for number in range(len(sizes))]
    members = [
        *fields,
        f"i64 {', '.join(sizes)};",
        *_attributes(op),
        f"static DEV Args of(const Operand<RANK>* operands, const i64* sizes) {{ return {{{', '.join(values)}}}; }}",
    ]
    file = re.sub(r'["\\]', r"\\\g<0>", re.sub(r"\s", " ", code.name))  # NVRTC's errors will point into this file
    own = [f'#line {code.first_line} "{file}"', code.text, '#line 1 "opfuse.cu"']
    return "\n".join([*bodies, struct("Args", op, members), *own])


def plan_plugin(plan: Plan, kernel: Kernel[PluginSpec]) -> None:
    launch = PluginLaunch.of(plan, kernel, "cuda", _MAX_THREADS)
    views = [*launch.operands, *(view for group in launch.epilogues for view in group)]
    rank = max(len(view.shape) for view in views)
    plan.launch(
        kernel.name,
        "kernels/plugin/plugin.cuh",
        f"constexpr int BATCH_AXES = {len(launch.batch_shape)}, RANK = {rank};\n{kernel.source}",
        instance("plugin::Entry", "Args", launch.grid.threads, rank, len(views), len(launch.sizes)),
        blocks=launch.grid.blocks,
        threads=launch.grid.threads,
        params=PluginParams(operands=[Operand.of(view, rank) for view in views], sizes=list(launch.sizes.values())),
    )


PLUGIN = Family(PluginSpec, plugin_source, plan_plugin)
