"""A module class that keeps SSA names exactly when it prints and clones, since calls bind arguments by name."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from io import StringIO
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Dialect, Operation, Region, SSAValue
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove

from opfuse.dialects.kernel import KERNEL, KERNEL_OPS
from opfuse.dialects.launch import LAUNCH, TARGET_STAMP
from opfuse.dialects.locations import location
from opfuse.dialects.opf import OPF, TABLE_OPS
from opfuse.dialects.plugin import PLUGIN_OPS
from opfuse.dialects.sizes import SIZE_ARITHMETIC
from opfuse.support.errors import OpfuseError, Source
from opfuse.support.plugins import load_installed
from opfuse.text.foreign import is_foreign
from opfuse.text.graph import graph_of
from opfuse.text.svg import to_svg


def _is_splat(self: builtin.DenseIntOrFPElementsAttr) -> bool:
    """Returns whether all elements have the same bits, so that -0 differs from 0 and a NaN equals itself."""
    return self.data.data == self.data.data[: self.get_element_type().compile_time_size] * len(self)


# xDSL compares the values, and so prints [-0.0, 0.0] as a splat. Patching the class corrects all of its printers.
builtin.DenseIntOrFPElementsAttr.is_splat = _is_splat  # type: ignore[method-assign]


# The parts of these dialects that stand beside opf. The rest is parsed by upstream.py, and translated by import-linalg.
_ARITH = Dialect("arith", [arith.ConstantOp, *SIZE_ARITHMETIC], list(arith.Arith.attributes))
_TENSOR = Dialect("tensor", [tensor.DimOp])


def make_context() -> Context:
    load_installed()
    context = Context()
    for dialect in (builtin.Builtin, func.Func, _ARITH, _TENSOR, OPF, KERNEL, LAUNCH):
        context.load_dialect(dialect)
    from_plugins = {*TABLE_OPS.values(), *PLUGIN_OPS.values(), *KERNEL_OPS} - {*OPF.operations, *KERNEL.operations}
    for added in from_plugins:
        context._loaded_ops[added.name] = added  # `load_op` would refuse one that replaces a built-in op
    return context


_NATIVE_OPS = frozenset({*OPF.operations, *KERNEL.operations})  # every pass scans for others, so skip these quickly


def first_foreign(module: ModuleOp) -> Operation | None:
    """Returns the first op in a function that an importer has yet to translate."""
    ops = (op for each in functions(module) for op in each.body.ops if type(op) not in _NATIVE_OPS)
    return next(filter(is_foreign, ops), None)


def name_exactly(value: SSAValue, name: str | None) -> None:
    """Sets a value's name. It bypasses xDSL's `name_hint` setter, which would turn both `w_1` and `w_2` into `w`."""
    value._name = name


def functions(module: ModuleOp) -> list[func.FuncOp]:
    """Returns the functions that have a body."""
    return [op for op in module.ops if isinstance(op, func.FuncOp) and not op.is_declaration]


def lowered_target(module: ModuleOp) -> str | None:
    """Returns the target that the module has been lowered for, if any."""
    stamp = module.attributes.get(TARGET_STAMP)
    return stamp.data if isinstance(stamp, StringAttr) else None


def entry_function(module: ModuleOp, name: str = "main") -> func.FuncOp:
    """Returns the function of that name. If there is no @main, the only public function stands in for it."""
    by_name = {function.sym_name.data: function for function in functions(module)}
    public = [function for function in by_name.values() if function.sym_visibility != StringAttr("private")]
    if name == "main" and name not in by_name and len(public) == 1:
        return public[0]
    if name not in by_name:
        known = ", ".join(f"@{each}" for each in by_name) or "no functions"
        raise OpfuseError(f"there is no function @{name}; the program has {known}", location(module))
    return by_name[name]


class Module(ModuleOp):
    """An xDSL `ModuleOp` that keeps its source text, so that later errors can quote it."""

    source: Source | None = None

    @staticmethod
    def adopt(plain: ModuleOp, source: Source | None) -> Module:
        """Returns a `Module` into which the body and attributes of `plain` have been moved."""
        module = Module.create(
            properties=plain.properties,
            attributes=plain.attributes,
            location=plain.location,
            regions=[plain.detach_region(0)],
        )
        module.source = source
        return module

    def clone(self, *args: Any, **options: Any) -> Module:
        return copy_of(self)

    def __str__(self) -> str:
        return to_text(self)

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)  # xDSL's wraps the text, which then does not parse

    def _repr_svg_(self) -> str:
        """Returns the dataflow graph, which Jupyter displays."""
        return to_svg(graph_of(functions(self)))


def clone(op: Operation, copies: dict[Any, Any]) -> Operation:
    """Returns a copy of the op, with exact names. `copies` must map all that it reads, and gets what it defines.

    It is several times as fast as xDSL's, which also allows uses before definitions.
    """
    copy = type(op).__new__(type(op))
    Operation.__init__(  # without the conversions of `create`, which these attributes have been through
        copy,
        operands=[copies[each] for each in op._operands],
        result_types=[each.type for each in op.results],
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
        successors=[copies[each] for each in op._successors],
        regions=[Region([_clone_block(block, copies) for block in region.blocks]) for region in op.regions],
    )
    _pair(op.results, copy.results, copies)
    return copy


def _clone_block(block: Block, copies: dict[Any, Any]) -> Block:
    copy = Block(arg_types=block.arg_types)
    _pair(block.args, copy.args, copies)
    copy.add_ops([clone(op, copies) for op in block.ops])
    return copy


def _pair(originals: Sequence[SSAValue], values: Sequence[SSAValue], copies: dict[Any, Any]) -> None:
    for old, new in zip(originals, values, strict=True):
        copies[old], new._name = new, old._name


def copy_of(module: ModuleOp) -> Module:
    with suppress(KeyError):  # a branch, or a use before a definition
        return Module.adopt(cast(ModuleOp, clone(module, {})), source_of(module))
    copies: dict[SSAValue, SSAValue] = {}
    copy = Module.adopt(ModuleOp.clone(module, copies, clone_name_hints=False), source_of(module))
    for old, new in copies.items():
        name_exactly(new, old.name_hint)
    return copy


def source_of(module: ModuleOp) -> Source | None:
    return module.source if isinstance(module, Module) else None


class _Printer(Printer):
    """Prints values under their own names. A name that is already in scope gets a numeric suffix."""

    def __init__(self, stream: StringIO, generic: bool, locations: bool) -> None:
        super().__init__(stream, print_generic_format=generic, print_debuginfo=locations)
        self._taken: list[dict[str, int]] = [{}]  # for each open scope: name -> the next suffix to try

    def print_op(self, op: Operation) -> None:
        for result in op.results:  # results belong to the enclosing scope
            self._name(result)
        opens_scope = op.has_trait(IsolatedFromAbove)
        if opens_scope:
            self._taken.append({})
        super().print_op(op)
        if opens_scope:
            self._taken.pop()

    def print_ssa_value(self, value: SSAValue) -> str:
        self._name(value)
        return super().print_ssa_value(value)

    def print_string_literal(self, string: str) -> None:
        """Prints the string with any lone surrogates replaced. A file name that is not UTF-8 has them."""
        super().print_string_literal(string.encode(errors="replace").decode())

    def _name(self, value: SSAValue) -> None:
        if value in self._ssa_values:
            return
        taken, name = self._taken[-1], value.name_hint or ""
        stem = "" if name.isdigit() else name
        while not name or any(name in scope for scope in self._taken):
            number = max(scope.get(stem, 0) for scope in self._taken)
            taken[stem] = number + 1
            name = f"{stem}_{number}" if stem else str(number)
        taken.setdefault(name, 1)
        self._ssa_values[value] = name


def to_text(op: Operation, generic: bool = False, locations: bool = False) -> str:
    stream = StringIO()
    _Printer(stream, generic, locations).print_op(op)
    return stream.getvalue()
