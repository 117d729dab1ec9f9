"""Parses a pipeline as mlir-opt and xdsl-opt spell it: `builtin.module(a, b{option=1 flag})`."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec

from opfuse.passes.registry import FUSING, PASSES, PIPELINES, TIDYING
from opfuse.support.errors import OpfuseError, Source, did_you_mean, quoting
from opfuse.support.plugins import load_installed

_OPENING = re.compile(r"\s*(?:builtin\.module|func\.func|any)\s*\(")  # every pass finds its own functions
_PASS = re.compile(r'\s*([\w-]+)\s*(?:\{((?:[^}"]|"[^"]*")*)\})?')
_CLOSING = re.compile(r"\s*\)")
_COMMA = re.compile(r"\s*,")
_ITEM = r'"[^"]*"|[^\s,"=]+'
_OPTION = re.compile(rf"[\s,]*([\w-]+)(?:\s*=\s*((?:{_ITEM})(?:,(?![\w-]+=)(?:{_ITEM}))*))?")
_MOST_TURNS = 20


@dataclasses.dataclass(frozen=True)
class Settling:
    """The end of to-kernels."""

    tidying: Sequence[ModulePass]
    fusing: Sequence[ModulePass]


def in_turn(steps: Sequence[ModulePass | Settling], module: ModuleOp) -> Iterator[ModulePass]:
    """Each pass must have run before the next is asked for."""

    for step in steps:
        if not isinstance(step, Settling):
            yield step
            continue
        for _ in range(_MOST_TURNS):
            before = list(module.walk())
            yield from step.tidying
            if list(module.walk()) == before:
                break
            yield from step.fusing


def parse_pipeline(text: str, defaults: Mapping[str, Any]) -> list[ModulePass | Settling]:
    """`defaults` fills the options of those names, in the passes that have them."""
    load_installed()
    source = Source("<pipeline>", text)
    with quoting(source):
        return [each for match in _entries(source) for each in _instantiate(match, source, defaults)]


def _entries(source: Source) -> Iterator[re.Match[str]]:
    text, at, depth = source.text, 0, 0
    while text[at:].strip():
        while opening := _OPENING.match(text, at):
            at, depth = opening.end(), depth + 1
        if match := _PASS.match(text, at):
            yield match
            at = match.end()
        elif not (depth and _CLOSING.match(text, at)):
            raise OpfuseError("expected the name of a pass", source.locate(at))
        while depth and (closing := _CLOSING.match(text, at)):
            at, depth = closing.end(), depth - 1
        if comma := _COMMA.match(text, at):
            at = comma.end()
        elif text[at:].strip():
            raise OpfuseError("expected a comma, or options in balanced braces", source.locate(at))
    if depth:
        raise OpfuseError("expected ')'", source.locate(len(text)))


def _instantiate(match: re.Match[str], source: Source, defaults: Mapping[str, Any]) -> list[ModulePass | Settling]:
    name, place = match[1], source.locate(match.start(1))
    if name not in PASSES and name not in PIPELINES:
        raise OpfuseError(f"unknown pass '{name}'{did_you_mean(name, [*PASSES, *PIPELINES])}", place)
    options = dict(_options(match, source))
    if name in PIPELINES:
        for option in options.keys() - ({"target"} if name == "to-cuda" else set()):
            raise OpfuseError(f"'{name}' has no option '{option}'", place)
        steps = parse_pipeline(PIPELINES[name], {**defaults, **{option: value[0] for option, value in options.items()}})
        ending = ([PASSES[each]() for each in names.split(",")] for names in (TIDYING, FUSING))
        return [*steps, Settling(*ending)] if name == "to-kernels" else steps
    known = [field.name for field in dataclasses.fields(PASSES[name])]
    for option in options.keys() - known:
        raise OpfuseError(f"'{name}' has no option '{option}'{did_you_mean(option, known)}", place)
    options = {option: (value,) for option, value in defaults.items() if option in known} | options
    try:
        return [PASSES[name].from_spec(ArgSpec(name, options))]
    except ValueError:
        wanted = {option: hint for option, hint in get_type_hints(PASSES[name]).items() if option in known}
        listed = ", ".join(f"{option}: {getattr(hint, '__name__', hint)}" for option, hint in wanted.items())
        raise OpfuseError(f"expected the options of '{name}' to fit {{{listed}}}", place) from None
    except OpfuseError as error:
        raise OpfuseError(error.message, error.location or place) from None


def _options(match: re.Match[str], source: Source) -> Iterator[tuple[str, tuple[Any, ...]]]:
    at, end = match.span(2)
    while source.text[at:end].strip(" ,\t\n"):
        option = _OPTION.match(source.text, at, end)
        if option is None:
            raise OpfuseError("expected an option, as name=value", source.locate(at))
        yield option[1].replace("-", "_"), tuple(map(_value, re.findall(_ITEM, option[2] or "true")))
        at = option.end()


def _value(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text.strip('"')
