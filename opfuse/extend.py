"""Adds predicates, elementwise ops, rules and passes to opfuse. docs/extending.md has examples."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from xdsl.passes import ModulePass

from opfuse.dialects.opf import elementwise
from opfuse.passes.apply_rules import PLUGIN_RULES
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import load_rules
from opfuse.rules.vocabulary import find_op, predicate
from opfuse.support.elements import Kind
from opfuse.support.errors import OpfuseError

__all__ = ["add_elementwise", "add_pass", "add_rules", "predicate"]

_Pass = TypeVar("_Pass", bound=type[ModulePass])
_KINDS = {"float": Kind.FLOAT, "integer": Kind.INTEGER, "number": Kind.NUMBER, "any": Kind.ANY}


def add_elementwise(
    name: str,
    *,
    arity: int,
    numpy: Callable[..., Any],
    cuda: str,
    elements: str = "float",
    commutative: bool = False,
) -> None:
    """Defines an op such as "mylib.softplus", which then parses, interprets, fuses and compiles.

    `numpy` gets its floats as float64 arrays. `cuda` is an expression in {0}, {1} and {2}.
    """
    if not re.fullmatch(r"([a-z_][a-z0-9_]*\.)?[a-z_][a-z0-9_]*", name):
        raise OpfuseError(f"expected a name such as 'mylib.softplus', got '{name}'")
    if find_op(name) or name.partition(".")[0] in ("kernel", "launch", "builtin", "func", "arith", "tensor"):
        raise OpfuseError(f"the name '{name}' is taken")
    if arity not in (1, 2, 3) or elements not in _KINDS:
        raise OpfuseError(f"expected an arity from 1 to 3, and elements among {', '.join(_KINDS)}")
    try:
        cuda.format(*range(arity))
    except (IndexError, KeyError, ValueError):
        raise OpfuseError(f"expected the CUDA of '{name}' to use only {{0}} to {{{arity - 1}}} in braces") from None
    row = elementwise.Elementwise(
        name.removeprefix("opf."), arity, _KINDS[elements], numpy, cuda, commutative=commutative
    )
    elementwise.TABLE_OPS[row.name] = elementwise.define(row)


def add_rules(rules: str | Path) -> None:
    """Adds rules, as text or a file, to every run of apply-rules, and so of to-kernels."""
    PLUGIN_RULES.extend(load_rules(rules))


def add_pass(pass_class: _Pass) -> _Pass:
    """Makes an xDSL pass available by its name. Its dataclass fields are its options. It suits a decorator."""
    if not (isinstance(pass_class, type) and issubclass(pass_class, ModulePass) and hasattr(pass_class, "name")):
        raise OpfuseError(f"expected a subclass of xDSL's ModulePass with a name, got {pass_class!r}")
    if pass_class.name in PIPELINES or PASSES.setdefault(pass_class.name, pass_class) is not pass_class:
        raise OpfuseError(f"there is already a pass named '{pass_class.name}'")
    return pass_class
