"""Builds a program's arguments from `--input` text, and generates the rest: consistent sizes and seeded contents."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.shapes import Requirement, Shapes
from opfuse.dialects.sizes import Evaluator, Size, Symbol
from opfuse.dialects.values import element, is_index, rank, static_shape
from opfuse.reference.files import read_archive, read_array
from opfuse.support.elements import Array, Element, Kind
from opfuse.support.errors import OpfuseError, Source, did_you_mean

_DEFAULT = re.compile(r"^[ \t]*//[ \t]*input:[ \t]*(\S.*?)\s*$", re.MULTILINE)
_SHAPE = re.compile(r"\d{1,99}(x\d{1,99}){0,31}")  # within the limits of int() and of NumPy's rank

Given = Array | tuple[int, ...] | int  # contents, only a shape, or the value of an index


def argument_names(function: func.FuncOp) -> list[str]:
    return [argument.name_hint or f"arg{argument.index}" for argument in function.args]


def defaults_in(source: Source | None, function: func.FuncOp, strict: bool = True) -> dict[str, Given]:
    """Returns the inputs in `// input: name=...` comments. Unless `strict`, it skips those that do not apply."""
    given: dict[str, Given] = {}
    if source is not None:
        for match in _DEFAULT.finditer(source.text):
            try:
                given.update([parse_input(match[1], function, Path(source.name).parent)])
            except OpfuseError as error:
                if strict:
                    raise OpfuseError(error.message, source.locate(match.start(1))) from None
    return given


def parse_input(text: str, function: func.FuncOp, folder: Path = Path()) -> tuple[str, Given]:
    """Parses `x=512x4096`, `lens=[5,3,8]`, `n=7` or `w=@w.npy` into an argument's name and value."""
    name, equals, value = (part.strip() for part in text.partition("="))
    name, names = name.removeprefix("%"), argument_names(function)
    if not equals:
        raise OpfuseError(f"expected an input as name=512x64, name=[1,2] or name=@file.npy, got '{text}'")
    if name not in names:
        raise OpfuseError(f"@{function.sym_name.data} has no argument '{name}'{did_you_mean(name, names)}")
    argument = function.args[names.index(name)]
    if value.startswith("@"):
        return name, _given_for(argument, name, read_array(folder / value[1:], name, element(argument)))
    if rank(argument) and _SHAPE.fullmatch(value):
        return name, tuple(int(size) for size in value.split("x"))
    try:
        contents = json.loads(value)
    except (ValueError, RecursionError):
        raise OpfuseError(f"expected sizes, a list or @file.npy for '{name}', got '{value}'") from None
    return name, _given_for(argument, name, from_python(contents, element(argument), name))


def _given_for(argument: SSAValue, name: str, array: Array) -> Given:
    if not is_index(argument):
        return array
    if array.ndim or array.dtype.kind not in "iu":
        raise OpfuseError(
            f"expected one integer for the index '{name}', got {array.dtype} of shape {list(array.shape)}"
        )
    return int(array)


def from_python(contents: Any, of: Element, name: str) -> Array:
    """Converts a number or nested lists to an array of `of`. A conversion to integers must be exact."""
    try:
        array = np.array(contents)
    except ValueError:
        raise OpfuseError(f"expected the rows of '{name}' to have equal lengths") from None
    if array.dtype.kind not in "biuf":
        raise OpfuseError(f"expected '{name}' to hold {of} numbers")
    with np.errstate(all="ignore"):
        converted = of.stored(array)
    if of.kind is not Kind.FLOAT and (converted != array).any():
        raise OpfuseError(f"expected '{name}' to hold {of} numbers, got {array[converted != array].flat[0]}")
    return converted


def weights_in(path: Path, function: func.FuncOp) -> dict[str, Given]:
    """Returns the arrays in an archive whose names are those of the function's arguments."""
    names = argument_names(function)
    found = read_archive(path, dict(zip(names, map(element, function.args), strict=True)))
    if not found:
        raise OpfuseError(
            f"no array in {path} is named as an argument of @{function.sym_name.data}: {', '.join(names):.200}"
        )
    return {name: _given_for(function.args[names.index(name)], name, array) for name, array in found.items()}


def open_symbols(argument: SSAValue) -> list[Symbol]:
    if is_index(argument):
        return [Symbol(argument)]
    return [Symbol(argument, axis) for axis, size in enumerate(static_shape(argument)) if size is None]


def choose_sizes(function: func.FuncOp, shapes: Shapes, fixed: Mapping[Symbol, int], default: int) -> dict[Symbol, int]:
    """Returns a value for every dynamic size and index argument: `default`, unless a requirement needs another."""
    sizes = {symbol: default for argument in function.args for symbol in open_symbols(argument)} | dict(fixed)
    satisfy_all(shapes.requirements, sizes, set(fixed))
    return sizes


def satisfy_all(requirements: Sequence[Requirement], sizes: dict[Symbol, int], pinned: set[Symbol]) -> None:
    """Changes the sizes that are not pinned until the requirements hold, if it can."""
    for _ in range(len(sizes) + 1):  # each round pins a symbol, which may violate an earlier requirement
        evaluate = Evaluator(sizes)
        violated = [requirement for requirement in requirements if not requirement.holds(evaluate)]
        if not any(_satisfy(requirement, sizes, pinned) for requirement in violated):
            break


def _satisfy(requirement: Requirement, sizes: dict[Symbol, int], pinned: set[Symbol]) -> bool:
    """Tries to meet a requirement by changing one symbol that is not yet pinned. Returns whether it pinned one."""
    difference = Size.of(requirement.left) - requirement.right
    free = [symbol for symbol in dict.fromkeys(difference.symbols()) if symbol in sizes and symbol not in pinned]
    for symbol in free:
        at_one, at_two = (Evaluator(sizes | {symbol: trial})(difference) for trial in (1, 2))
        root = [1 - at_one // (at_two - at_one)] if at_two != at_one else []  # exact if it is linear
        for trial in [*root, *range(sizes[symbol], sizes[symbol] + 256), *range(1, 256)]:
            if trial > 0 and requirement.holds(Evaluator(sizes | {symbol: trial})):
                sizes[symbol] = trial
                pinned.add(symbol)
                return True
    if len(free) > 1:  # as in n * m = 48: pin one to 1, and solve for the other in the next round
        sizes[free[0]] = 1
        pinned.add(free[0])
    return len(free) > 1


def solve_sizes(function: func.FuncOp, shapes: Shapes, given: Mapping[str, Given], default_size: int = 8) -> Evaluator:
    """Returns a value for every size: what the given arguments imply, and otherwise the default."""
    named = dict(zip(argument_names(function), function.args, strict=True))
    fixed: dict[Symbol, int] = {}
    for name, value in given.items():
        shape = value if isinstance(value, tuple) else np.shape(value)
        if len(shape) == rank(named[name]):  # the call reports any other rank
            for symbol in open_symbols(named[name]):
                fixed[symbol] = int(np.asarray(value)) if symbol.axis is None else shape[symbol.axis]
    return Evaluator(choose_sizes(function, shapes, fixed, default_size))


def make_arguments(
    function: func.FuncOp, given: Mapping[str, Given], seed: int = 0, default_size: int = 8
) -> list[Array | int]:
    """An argument for each parameter: the given contents, or else seeded random ones."""
    named = dict(zip(argument_names(function), function.args, strict=True))
    shapes = Shapes.of_function(function)
    evaluate = solve_sizes(function, shapes, given, default_size)

    arguments: list[Array | int] = []
    for position, (name, argument) in enumerate(named.items()):
        if is_index(argument) and name not in given:
            arguments.append(evaluate(shapes.size(argument)))
        elif isinstance(chosen := given.get(name, tuple(map(evaluate, shapes[argument]))), tuple):
            if math.prod(size or 1 for size in chosen) >= 2**48:
                raise OpfuseError(f"the argument '{name}' of shape {list(chosen)} is too large to make")
            generator = np.random.default_rng([seed, position])
            arguments.append(_random(argument, chosen, generator, shapes, evaluate))
        else:
            arguments.append(chosen)
    return arguments


def _random(
    argument: SSAValue, shape: tuple[int, ...], generator: np.random.Generator, shapes: Shapes, evaluate: Evaluator
) -> Array:
    of = element(argument)
    if of.kind is Kind.BOOL:
        return np.asarray(generator.random(shape) < 0.5)
    if of.kind is Kind.FLOAT:
        normal = generator.standard_normal(shape, np.float64 if of.bits == 64 else np.float32)
        return np.asarray(normal * _weight_scale(argument, shapes, evaluate)).astype(of.dtype)
    for use in argument.uses:
        if isinstance(use.operation, opf.PutOp) and use.index == 1:  # the indices of a put must be distinct
            return generator.permutation(math.prod(shape)).reshape(shape).astype(of.dtype)
        if isinstance(use.operation, opf.GroupedMatmulOp) and use.index == 2:  # the groups take all the rows
            rows = evaluate(shapes[use.operation.a][0])
            cuts = np.sort(generator.integers(0, rows + 1, max(math.prod(shape) - 2, 0)))
            return np.resize([0, *cuts, rows], shape).astype(of.dtype)
    if any(isinstance(use.operation, opf.UnpackOp) for use in argument.uses):  # every field of a word varies
        return np.frombuffer(generator.bytes(of.bytes_for(math.prod(shape))), of.dtype).reshape(shape).copy()
    least = 0 if of.signed else 123  # bytes are zero points or biased exponents, which lie mid-range
    return np.asarray(generator.integers(least, least + 8, shape)).astype(of.dtype)


def _weight_scale(value: SSAValue, shapes: Shapes, evaluate: Evaluator) -> float:
    """Returns 1 / sqrt(K) for a matmul's weight, and otherwise 1, so that a deep program's values stay in range."""
    for use in value.uses:
        if isinstance(use.operation, opf.MatmulOp | opf.GroupedMatmulOp | kernel.GemmOp) and use.index == 1:
            return math.pow(max(evaluate(shapes[use.operation.a][-1]), 1), -0.5)
        if isinstance(use.operation, opf.TransposeOp):
            return _weight_scale(use.operation.result, shapes, evaluate)
    return 1.0
