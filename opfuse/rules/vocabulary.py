"""Name lookup for rules: ops, classes of ops, predicates and builders."""

from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects import arith
from xdsl.ir import Operation

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.plugin import PLUGIN_OPS, PluginOp
from opfuse.rules.syntax import Call

_Function = TypeVar("_Function", bound=Callable[..., Any])

BUILT_IN_FOLDER = "<opfuse>/passes/"  # the prefix of the built-in rules' file names in locations
PREDICATES: dict[str, Callable[..., Any]] = {}
USERS_PREDICATES: dict[str, Callable[..., Any]] = {}
BUILDERS: dict[str, Callable[..., Any]] = {}
OP_CLASSES: dict[str, type[Operation]] = {
    "elementwise": opf.ElementwiseOp,
    "view": opf.ViewOp,
    "constant": arith.ConstantOp,
    "plugin": PluginOp,
}
_OPS = {op.name: op for op in opf.OPF.operations if issubclass(op, Op)}


def _register(table: dict[str, Callable[..., Any]], function: _Function) -> _Function:
    earlier = table.setdefault(function.__name__, function)
    assert earlier is function, f"{earlier.__module__} has a function named '{function.__name__}' already"
    return function


def predicate(function: _Function) -> _Function:
    """Registers a built-in predicate. `extend.predicate` describes its arguments."""
    return _register(PREDICATES, function)


def builder(function: _Function) -> _Function:
    """Registers a function for `emit` clauses. It takes the `Rewrite` first, and returns one or more values."""
    return _register(BUILDERS, function)


def find_function(call: Call, may_build: bool) -> tuple[Callable[..., Any] | None, bool]:
    """Returns a call's function and whether it is a builder. Users' predicates shadow others only in users' rules."""
    if call.name in USERS_PREDICATES and not call.place.file.startswith(BUILT_IN_FOLDER):
        return USERS_PREDICATES[call.name], False
    return (BUILDERS[call.name], True) if may_build and call.name in BUILDERS else (PREDICATES.get(call.name), False)


def op_names() -> list[str]:
    names = [*_OPS, *(op.name for op in kernel.KERNEL_OPS), *opf.TABLE_OPS, *PLUGIN_OPS]
    return list(dict.fromkeys(name.removeprefix("opf.") for name in names))


def built_in_op(name: str) -> type[Op] | None:
    """Returns opfuse's own op of that name, without `opf.`, even if a plug-in has replaced it."""
    return _OPS.get(f"opf.{name}")


def find_op(name: str) -> type[Op] | None:
    """Returns the op of that name, in which `opf.` may be left out. It may be a plug-in's."""
    short = name.removeprefix("opf.")
    found = opf.TABLE_OPS.get(short) or built_in_op(short) or PLUGIN_OPS.get(name)
    return found or next((op for op in kernel.KERNEL_OPS if op.name == name), None)


def find_op_or_class(name: str) -> type[Operation] | None:
    return OP_CLASSES.get(name) or find_op(name)
