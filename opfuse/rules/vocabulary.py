"""What the names in a rule refer to: ops, classes of ops, predicates and builders."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])

PREDICATES: dict[str, Callable[..., Any]] = {}
BUILDERS: dict[str, Callable[..., Any]] = {}
OP_CLASSES: dict[str, type[Op]] = {"elementwise": opf.ElementwiseOp, "view": opf.ViewOp}


def predicate(function: _Function) -> _Function:
    """Makes a function callable from rules, under its own name.

    It gets matched operands as xDSL values, attributes as Python values, and None for a name that the match
    left unbound. It must not change the program.
    """
    PREDICATES[function.__name__] = function
    return function


def builder(function: _Function) -> _Function:
    """Makes a function callable from `emit`. It gets the `Rewrite` first, and returns a value or several."""
    BUILDERS[function.__name__] = function
    return function


def _ops() -> Iterator[type[Op]]:
    yield from (op for op in opf.OPF.operations if issubclass(op, Op))
    yield from opf.TABLE_OPS.values()
    yield from kernel.KERNEL_OPS


def op_names() -> list[str]:
    return [op.name.removeprefix("opf.") for op in _ops()]


_found: dict[str, type[Op]] = {}


def find_op(name: str) -> type[Op] | None:
    """The op of that name; `opf.` may be left out."""
    if name not in _found:  # a plug-in may have added ops since the last look
        _found.update({spelling: op for op in _ops() for spelling in (op.name, op.name.removeprefix("opf."))})
    return _found.get(name)


def find_op_or_class(name: str) -> type[Op] | None:
    return OP_CLASSES.get(name) or find_op(name)
