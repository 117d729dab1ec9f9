"""Adds ops, kernels, predicates, rules and passes to opfuse. docs/extending.md has examples."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from xdsl.passes import ModulePass

from opfuse.dialects import plugin
from opfuse.dialects.opf import elementwise
from opfuse.dialects.schema import KINDS, parse_schema
from opfuse.passes.general.apply_rules import PLUGIN_RULES
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import load_rules
from opfuse.rules.vocabulary import BUILDERS, PREDICATES, USERS_PREDICATES, built_in_op, find_op_or_class
from opfuse.support.callers import at_caller, caller
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError, Source
from opfuse.support.plugins import EXTENSIONS, TORCH_OPS

__all__ = ["Kernel", "add_elementwise", "add_op", "add_pass", "add_rules", "predicate", "torch_op"]

_Pass = TypeVar("_Pass", bound=type[ModulePass])
_Function = TypeVar("_Function", bound=Callable[..., Any])
_DIALECTS = ("kernel", "launch", "builtin", "func", "arith", "tensor", "stablehlo", "chlo", "mhlo", "sdy")
# The ops of release 1. A plug-in written for it may have taken any other name, and then its op replaces opfuse's.
_FIRST_OPS = re.findall(
    r"\w+",
    """neg abs exp log sqrt rsqrt tanh erf erfc sin cos sigmoid relu silu not gelu add sub mul div rem pow max min and
    or xor compare select cast reshape broadcast transpose slice concat iota take take_along put matmul reduce softmax
    rms_norm layer_norm rope cumsum cumprod sort topk sample attention varlen_attention paged_attention""",
)


def predicate(function: _Function) -> _Function:
    """Makes a function callable from rules, under its own name. Use it as a decorator.

    It receives matched operands as xDSL values, attributes as Python values, and None for a name that the match
    left unbound. It must not change the program.
    """
    if not callable(function) or not getattr(function, "__name__", "").isidentifier():
        raise OpfuseError(f"expected a function with a name, as `def` makes, got {function!r}")
    USERS_PREDICATES[function.__name__] = function
    EXTENSIONS.append(function.__name__)
    return function


@at_caller()
def add_elementwise(
    name: str,
    *,
    arity: int,
    numpy: Callable[..., Any],
    cuda: str,
    wgsl: str | None = None,
    elements: str = "float",
    commutative: bool = False,
) -> None:
    """Defines an op such as "mylib.softplus", which then parses, interprets, fuses and compiles.

    `numpy` is the reference, and receives floats as float64 arrays. `cuda` is a C++ expression, in which {0}, {1}
    and {2} stand for the operands. `wgsl` is the same in WGSL, where {type} also stands for their type.
    """
    if not isinstance(name, str) or not re.fullmatch(r"([a-z_][a-z0-9_]*\.)?[a-z_][a-z0-9_]*", name):
        raise OpfuseError(f"expected a name such as 'mylib.softplus', got {name!r}")
    short_name = name.removeprefix("opf.")
    is_function = short_name in BUILDERS or short_name in PREDICATES
    found = find_op_or_class(short_name)
    is_replaceable = found is not None and found is built_in_op(short_name) and short_name not in _FIRST_OPS
    if is_function or (found and not is_replaceable) or name.partition(".")[0] in _DIALECTS:
        raise OpfuseError(f"the name '{name}' is taken")
    if type(arity) is not int or not 1 <= arity <= 3 or elements not in tuple(KINDS):
        raise OpfuseError(f"expected an arity from 1 to 3, and elements among {', '.join(KINDS)}")
    if not callable(numpy):
        raise OpfuseError(f"expected `numpy` of '{name}' to be a function, got {numpy!r}")
    _check_expression(name, "cuda", cuda, arity)
    if wgsl is not None:
        _check_expression(name, "wgsl", wgsl, arity, type="f32")
    row = elementwise.Elementwise(
        short_name, arity, KINDS[elements], _checked(name, numpy), cuda, wgsl=wgsl, commutative=commutative
    )
    elementwise.TABLE_OPS[row.name] = elementwise.define(row)
    EXTENSIONS.append(name)


def _check_expression(name: str, language: str, expression: str, arity: int, **named: str) -> None:
    try:
        str.format(expression, *["x"] * arity, **named)
    except (IndexError, KeyError, ValueError, TypeError, AttributeError):
        wanted = f"a string with only {{0}} to {{{arity - 1}}}{''.join(f' and {{{each}}}' for each in named)} in braces"
        raise OpfuseError(f"expected the `{language}` expression of '{name}' to be {wanted}") from None


def _checked(name: str, numpy: Callable[..., Any]) -> Callable[..., Array]:
    """Wraps a user's reference, so that it receives broadcast copies of the operands and its result is validated."""

    def call(*operands: Array) -> Array:
        copies = [np.array(operand) for operand in np.broadcast_arrays(*operands)]
        try:
            result = np.asarray(numpy(*copies))
        except Exception as error:
            raise OpfuseError(f"the `numpy` function of '{name}' raised {type(error).__name__}: {error}") from error
        if result.shape != copies[0].shape or result.dtype.kind not in "biuf":
            wanted, given = f"real numbers of shape {list(copies[0].shape)}", f"{result.dtype} of {list(result.shape)}"
            raise OpfuseError(f"expected the `numpy` function of '{name}' to give {wanted}, got {given}")
        return result

    return call


@dataclass(frozen=True)
class Kernel:
    """The device code of an op, in one language.

    `source` is the code, or a Path to it. It defines a function named `kernel`, which every thread runs.
    `grid` returns (blocks, threads in a block). It receives the op's sizes and attributes, as attributes of one object.
    """

    source: str | Path
    grid: Callable[[Any], Sequence[int]]


@at_caller()
def add_op(
    schema: str,
    *,
    numpy: Callable[..., Any],
    cuda: Kernel | None = None,
    wgsl: Kernel | None = None,
    epilogue: bool = False,
) -> None:
    """Defines an op with its own kernel, from a schema such as "mylib.norm(x: float[..., n]) -> float[..., n]".

    `numpy` is the reference. It receives the operands by position, floats as float64, and the attributes by name.
    `epilogue` lets elementwise ops fuse into the kernel, which must then only `store` its results, each element once.
    """
    parsed = parse_schema(schema)
    if find_op_or_class(parsed.name) or parsed.name.partition(".")[0] in ("opf", *_DIALECTS):
        raise OpfuseError(f"the name '{parsed.name}' is taken")
    if not callable(numpy):
        raise OpfuseError(f"expected `numpy` of '{parsed.name}' to be a function, got {numpy!r}")
    given = {language: each for language, each in {"cuda": cuda, "wgsl": wgsl}.items() if each is not None}
    kernels = {language: _device_code(parsed.name, language, each) for language, each in given.items()}
    plugin.PLUGIN_OPS[parsed.name] = plugin.define(plugin.Definition(parsed, numpy, kernels, bool(epilogue), caller()))
    EXTENSIONS.append(parsed.name)


def _device_code(name: str, language: str, kernel: Kernel) -> plugin.DeviceCode:
    if not (isinstance(kernel, Kernel) and isinstance(kernel.source, str | Path) and callable(kernel.grid)):
        wanted = "an extend.Kernel of the code or its Path, and a function that gives the grid"
        raise OpfuseError(f"expected `{language}` of '{name}' to be {wanted}")
    source = Source.read(kernel.source) if isinstance(kernel.source, Path) else Source(f"<{name}>", kernel.source)
    if not re.search(r"\bkernel\s*\(", source.text):
        hint = "" if "\n" in source.text else "; for a file, pass a Path"
        raise OpfuseError(f"expected the `{language}` code of '{name}' to define a function named `kernel`{hint}")
    return plugin.DeviceCode(source, kernel.grid)


def torch_op(name: str) -> Callable[[_Function], _Function]:
    """Returns a decorator that makes a function the translation of a torch op, such as "aten.softplus".

    The function takes the op's arguments, with xDSL values for tensors, and builds ops with `opfuse.build`. It returns
    the op's results, or NotImplemented for a call that it leaves as it was.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.|::)\w+(\.\w+)?", name):
        raise OpfuseError(f"expected the name of a torch op, such as 'aten.softplus', got {name!r}", caller())

    def add(function: _Function) -> _Function:
        TORCH_OPS[name.replace("::", ".")] = function
        return function

    return add


def add_rules(rules: str | Path) -> None:
    """Adds rules, as text or a file, to every run of apply-rules. The to-kernels pipeline includes that pass."""
    PLUGIN_RULES.extend(load_rules(rules))
    EXTENSIONS.append("rules")


def add_pass(pass_class: _Pass) -> _Pass:
    """Registers an xDSL pass under its name, with its dataclass fields as options. Use it as a decorator."""
    if not (isinstance(pass_class, type) and issubclass(pass_class, ModulePass)) or inspect.isabstract(pass_class):
        raise OpfuseError(f"expected a subclass of xDSL's ModulePass that defines apply, got {pass_class!r}")
    if not isinstance(name := getattr(pass_class, "name", None), str) or not re.fullmatch(r"[\w-]+", name):
        raise OpfuseError(f"expected {pass_class.__name__} to have a name such as 'count-ops', got {name!r}")
    if pass_class.name in PIPELINES or PASSES.setdefault(pass_class.name, pass_class) is not pass_class:
        raise OpfuseError(f"there is already a pass named '{pass_class.name}'")
    EXTENSIONS.append(name)
    return pass_class
