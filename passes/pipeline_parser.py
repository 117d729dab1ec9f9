"""Turns the text of a pipeline, such as `cse,fuse-gemm{skip=pair_products}`, into passes. See pipeline.lark."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import get_type_hints

import lark
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec

from opfuse.passes.general.fixed_point import FixedPoint, Step
from opfuse.passes.registry import CLEANUP, FUSING, LAST, PASSES, PIPELINES
from opfuse.support.errors import Location, OpfuseError, Source, did_you_mean, quoting
from opfuse.support.plugins import load_installed

Value = str | int | float | bool


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One entry of a pipeline: the name of a pass or of another pipeline, and its options."""

    name: str
    options: dict[str, tuple[Value, ...]]  # by the name of the pass's field; a bare flag has the value True
    place: Location


def parse_pipeline(text: str, defaults: Mapping[str, Value]) -> list[Step]:
    """Returns the passes that the text names. `defaults` gives values to options that the text does not set."""
    load_installed()
    source = Source("<pipeline>", text)
    with quoting(source):
        return [step for invocation in parse_invocations(source) for step in _instantiate(invocation, defaults)]


@cache
def _lark() -> lark.Lark:
    grammar = resources.files(__package__).joinpath("pipeline.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr")


def parse_invocations(source: Source) -> list[Invocation]:
    """Returns the entries of a pipeline in order. Raises at a syntax error or an unknown name, whichever is first."""
    if not source.text or all(name in PASSES or name in PIPELINES for name in source.text.split(",")):
        names = re.finditer("[^,]+", source.text)  # the usual case, without the tenth of a second that Lark needs
        return [Invocation(name[0], {}, source.locate(name.start())) for name in names]
    parser = _lark().parse_interactive(source.text)
    tokens: list[lark.Token] = []
    try:
        for token in parser.iter_parse():
            if token.type == "PASS_NAME" and token not in PASSES and token not in PIPELINES:
                message = f"unknown pass '{token}'{did_you_mean(token, [*PASSES, *PIPELINES])}"
                raise OpfuseError(message, source.locate(token.start_pos or 0))
            tokens.append(token)
        tree = parser.feed_eof()
    except lark.UnexpectedInput as error:
        accepted = [token for token in tokens if token is not getattr(error, "token", None)]
        raise _syntax_error(accepted, source) from None
    invocations: list[Invocation] = _Builder(source).transform(tree)
    return invocations


@lark.v_args(inline=True)
class _Builder(lark.Transformer[lark.Token, list[Invocation]]):
    """Builds the invocations from Lark's tree. Each method handles the grammar rule of its name."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def start(self, *invocations: Invocation) -> list[Invocation]:
        return list(invocations)

    def invocation(self, name: lark.Token, *options: tuple[str, tuple[Value, ...]]) -> Invocation:
        return Invocation(str(name), dict(options), self._source.locate(name.start_pos or 0))

    def option(self, name: str, *values: str) -> tuple[str, tuple[Value, ...]]:
        return name.replace("-", "_"), tuple(map(_value, values)) or (True,)


def _value(text: str) -> Value:
    """Returns an option's value as a bool or a number if it reads as one. A quoted value is always a string."""
    if text in ("true", "false"):
        return text == "true"
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    return text.strip('"')


def _syntax_error(accepted: Sequence[lark.Token], source: Source) -> OpfuseError:
    """Returns an error that says what should have followed the tokens that the parser accepted."""
    complete = [token for token in accepted if token.type not in ("EQUAL", "_SEPARATOR", "_LIST_COMMA")]
    last, end = (complete[-1].type, complete[-1].end_pos or 0) if complete else (None, 0)
    rest = source.text[end:].lstrip()
    if last in ("_OPEN_BRACE", "OPTION_NAME", "VALUE"):
        return OpfuseError("expected an option, as name=value", source.locate(end))
    if not rest and last != "_ANCHOR":
        return OpfuseError("expected ')'", source.locate(len(source.text)))
    if last in (None, "_ANCHOR", "COMMA"):
        return OpfuseError("expected the name of a pass", source.locate(end))
    place = source.locate(len(source.text) - len(rest) if last == "PASS_NAME" else end)
    return OpfuseError("expected a comma, or options in balanced braces", place)


def _instantiate(invocation: Invocation, defaults: Mapping[str, Value]) -> list[Step]:
    """Returns one pass, or the steps of a named pipeline, whose options become defaults for the passes in it."""
    name, options = invocation.name, invocation.options
    if name not in PIPELINES:
        return [_create_pass(invocation, defaults)]
    for option in options.keys() - ({"target"} if name == "to-cuda" else set()):
        raise OpfuseError(f"'{name}' has no option '{option}'", invocation.place)
    steps = parse_pipeline(PIPELINES[name], {**defaults, **{option: values[0] for option, values in options.items()}})
    if name == "to-kernels":
        cleanup, fusing, last = ([PASSES[each]() for each in names.split(",")] for names in (CLEANUP, FUSING, LAST))
        steps += [FixedPoint(cleanup, fusing), *last]
    return steps


def _create_pass(invocation: Invocation, defaults: Mapping[str, Value]) -> ModulePass:
    name, place = invocation.name, invocation.place
    known = [field.name for field in dataclasses.fields(PASSES[name])]
    for option in invocation.options.keys() - known:
        raise OpfuseError(f"'{name}' has no option '{option}'{did_you_mean(option, known)}", place)
    options = {option: (value,) for option, value in defaults.items() if option in known} | invocation.options
    try:
        return PASSES[name].from_spec(ArgSpec(name, options))
    except ValueError:
        hints = {option: hint for option, hint in get_type_hints(PASSES[name]).items() if option in known}
        listed = ", ".join(f"{option}: {getattr(hint, '__name__', hint)}" for option, hint in hints.items())
        raise OpfuseError(f"expected the options of '{name}' to fit {{{listed}}}", place) from None
    except OpfuseError as error:
        raise OpfuseError(error.message, error.location or place) from None
