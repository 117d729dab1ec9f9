"""What the names in a rule refer to: ops, classes of ops, predicates and builders."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from xdsl.dialects import arith
from xdsl.ir import Operation

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])

PREDICATES: dict[str, Callable[..., Any]] = {}
BUILDERS: dict[str, Callable[..., Any]] = {}
OP_CLASSES: dict[str, type[Operation]] = {
    "elementwise": opf.ElementwiseOp,
    "view": opf.ViewOp,
    "constant": arith.ConstantOp,
}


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


@cache
def _ops(elementwise_count: int) -> dict[str, type[Op]]:
    """By name, with and without `opf.`. The count keys the cache, since plug-ins add ops."""
    every: list[type[Operation]] = [*opf.OPF.operations, *opf.TABLE_OPS.values(), *kernel.KERNEL_OPS]
    return {name: op for op in every if issubclass(op, Op) for name in (op.name, op.name.removeprefix("opf."))}


def op_names() -> list[str]:
    return [name for name in _ops(len(opf.TABLE_OPS)) if not name.startswith("opf.")]


def find_op(name: str) -> type[Op] | None:
    return _ops(len(opf.TABLE_OPS)).get(name)


def find_op_or_class(name: str) -> type[Operation] | None:
    return OP_CLASSES.get(name) or find_op(name)
