"""Wraps a plug-in's WGSL kernel: writes the functions through which it reaches its operands, and plans its dispatch."""

import math
from collections.abc import Iterator

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.plugin import PluginLaunch, device_code
from opfuse.backends.webgpu.codegen import BodyWriter, function, type_of
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.limits import check_limit
from opfuse.backends.webgpu.linker import verbatim
from opfuse.backends.webgpu.operands import Operand, bits_type
from opfuse.dialects.kernel import PluginKernelOp, PluginSpec
from opfuse.dialects.kernel.plugin import EpilogueSpec
from opfuse.dialects.locations import error_at
from opfuse.dialects.schema import BATCH, TensorSchema
from opfuse.dialects.values import element
from opfuse.support.elements import Element


def _parameters(tensor: TensorSchema) -> list[str]:
    return [f"i{axis}: u32" for axis in range(not tensor.is_batched, 1 + len(tensor.sizes))]


def _address(operand: int, tensor: TensorSchema) -> str:
    """Every operand is bound with a batch axis. One whose schema has no `...` is broadcast along it."""
    indices = ["i0" if tensor.is_batched else "0u", *(f"i{1 + axis}" for axis in range(len(tensor.sizes)))]
    return f"operand{operand}_at({', '.join(indices)})"


def _load(operand: int, tensor: TensorSchema, of: Element) -> str:
    head = f"load_{tensor.name}({', '.join(_parameters(tensor))}) -> {type_of(of)}"
    return function(head, [f"return decode_{of}(operand{operand}_get({_address(operand, tensor)}));"])


def _store(op: PluginKernelOp, number: int, epilogue: EpilogueSpec, first: int) -> Iterator[str]:
    """Yields the function that stores an element of a result. Its operands are numbered from `first`."""
    region, tensor, of = op.epilogue, op.definition.schema.results[number], epilogue.element
    head = f"store_{tensor.name}({', '.join([f'value: {type_of(of)}', *_parameters(tensor)])})"
    if not op.definition.has_epilogue:
        yield _load(first, tensor, of)
        yield function(head, [f"operand{first}_set({_address(first, tensor)}, encode_{of}(value));"])
        return
    inputs = [each for each in region.arguments if region.position_of(each) in epilogue.inputs]
    writer, lines = BodyWriter(region, inputs, epilogue.outputs, {region.given[number]: "value"}), []
    if inputs:
        fields = (f"x{own}: {bits_type(element(each).size)}" for own, each in enumerate(inputs))
        read = (f"operand{each}_get({_address(each, tensor)})" for each in range(first, first + len(inputs)))
        yield f"struct Inputs{number} {{ {', '.join(fields)} }}"
        lines.append(f"let x = Inputs{number}({', '.join(read)});")
    values = [region.yielded[each] for each in epilogue.outputs]
    stores = (
        f"operand{operand}_set({_address(operand, tensor)}, encode_{element(value)}({writer.value(value)}));"
        for operand, value in enumerate(values, first + len(inputs))
    )
    yield function(head, lines + writer.lines(values, stores), op)


def plugin_source(op: PluginKernelOp) -> str:
    code, schema = device_code(op, "wgsl").source, op.definition.schema
    sizes = [BATCH, *schema.size_names]
    declared = [
        f"struct Args {{ {', '.join(f'{name}: u32' for name in sizes)} }}",
        function("plugin_args() -> Args", [f"return Args({', '.join(f'p.size{n}' for n in range(len(sizes)))});"]),
    ]
    for name, value in op.plugin_attributes().items():
        if not math.isfinite(value):
            raise error_at(op, f"has the attribute {name} = {value}, which a WGSL constant cannot hold")
        declared.append(f"const attribute_{name} = {str(value).lower()};")
    for number, (tensor, operand) in enumerate(zip(schema.operands, op.main_operands(), strict=True)):
        declared += [
            f"alias type_{tensor.name} = {type_of(element(operand))};",
            _load(number, tensor, element(operand)),
        ]
    first = len(schema.operands)
    for number, epilogue in enumerate(op.epilogues()):
        declared.append(f"alias type_{schema.results[number].name} = {type_of(epilogue.element)};")
        declared += _store(op, number, epilogue, first)
        first += len(epilogue.inputs) + len(epilogue.outputs) if op.definition.has_epilogue else 1
    return "\n".join([verbatim(code.text), *declared])


def plan_plugin(plan: Plan, kernel: Kernel[PluginSpec]) -> None:
    launch = PluginLaunch.of(plan, kernel, "wgsl", adapter_of(plan).threads)
    check_limit("a size here is {}", max(launch.sizes.values()), "largest u32", 2**32 - 1)
    views = [(view, False) for view in launch.operands]
    for group, epilogue in zip(launch.epilogues, kernel.spec.epilogues, strict=True):
        views += [(view, position >= len(epilogue.inputs)) for position, view in enumerate(group)]
    dispatch(
        plan,
        kernel.name,
        "plugin.wgsl",
        kernel.source,
        groups=launch.grid.blocks,
        threads=launch.grid.threads,
        operands={
            f"operand{number}": Operand(view, is_written=is_written, flattened=len(launch.batch_shape))
            for number, (view, is_written) in enumerate(views)
        },
        scalars={f"size{number}": size for number, size in enumerate(launch.sizes.values())},
        constants={"INDEX": "i32"},  # an epilogue has no coordinates, so only small constants get this type
    )


PLUGIN = Family(PluginSpec, plugin_source, plan_plugin)
