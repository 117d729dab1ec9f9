"""Parses a .rules file, and checks its rules."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from typing import Any

import lark

from opfuse.rules.checker import check_rule
from opfuse.rules.syntax import (
    Call,
    Choice,
    Compound,
    Condition,
    Items,
    Literal,
    Name,
    Operator,
    Rest,
    Rule,
    Step,
    Term,
)
from opfuse.support.errors import Location, OpfuseError, Source, counted, quoting
from opfuse.support.plugins import load_installed
from opfuse.text.nesting import MAX_NESTING

MAX_TERMS = 10_000
_WORDS = {"true": True, "false": False, "none": None}
_TOKEN_NAMES = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end of the file"}
# Left out when a syntax error lists what could come next.
_UNHELPFUL_TOKENS = {"NAMESPACED", "COMPARE", "PLUS", "MINUS", "TIMES", "OVER", "AND", "OR", "QMARK", "VBAR", "IN"}


@cache
def _lark() -> lark.Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", propagate_positions=True, maybe_placeholders=True)


def parse_rules(source: Source) -> list[Rule]:
    load_installed()
    with quoting(source):
        try:
            rules = _Builder(source).transform(_lark().parse(source.text))
        except lark.UnexpectedInput as error:
            raise _syntax_error(error, source) from None
        except lark.exceptions.VisitError as error:
            raise error.orig_exc from None
        names: set[str] = set()
        for rule in rules:
            if rule.name in names:
                raise OpfuseError(f"there is already a rule named '{rule.name}'", rule.place)
            names.add(rule.name)
            check_rule(rule)
    return rules


def _syntax_error(error: lark.UnexpectedInput, source: Source) -> OpfuseError:
    if not isinstance(error, lark.UnexpectedToken):
        at = error.pos_in_stream or 0
        return OpfuseError(f"unexpected character {source.text[at]!r}", source.locate(at))
    accepted = (error.accepts or error.expected) - _UNHELPFUL_TOKENS
    spelled = sorted(_TOKEN_NAMES.get(name) or f"'{_lark().get_terminal(name).pattern.value}'" for name in accepted)
    at_end = error.token.type == "$END"
    found = _TOKEN_NAMES["$END"] if at_end else f"'{error.token}'"
    place = source.locate(len(source.text.rstrip()) if at_end else error.token.start_pos or 0)
    return OpfuseError(f"expected {' or '.join(spelled)}, got {found}", place)


@dataclass(frozen=True)
class _Pattern:
    """A macro, `pattern name(parameters) = body`, which is expanded at each use."""

    parameters: list[str]
    body: Term


def _substitute(term: Term, values: dict[str, Term]) -> Term:
    if isinstance(term, Name):
        return values.get(term.name, term)
    if isinstance(term, Compound):
        return replace(term, parts=tuple(_substitute(part, values) for part in term.parts))
    if isinstance(term, Call):
        return replace(
            term,
            arguments=tuple(_substitute(argument, values) for argument in term.arguments),
            attributes={name: _substitute(value, values) for name, value in term.attributes.items()},
        )
    return term


def _check_size(root: Term, subject: str, place: Location) -> None:
    """Limits a term's depth, since later steps recurse, and its size, which each `?` or pattern can double."""
    level = Counter([root])  # how many times each term occurs at this depth
    size = 0
    for _ in range(MAX_NESTING + 1):
        if not level:
            break
        size += level.total()
        parents, level = level, Counter()
        for term, count in parents.items():
            for child in term.children():
                level[child] += count
    for term in level:
        raise OpfuseError(f"terms are nested too deeply: the limit is {MAX_NESTING}", term.place)
    if size > MAX_TERMS:
        raise OpfuseError(f"{subject} expands to more than {MAX_TERMS:,} terms", place)


@lark.v_args(meta=True, inline=True)
class _Builder(lark.visitors.Transformer_NonRecursive[lark.Token, list[Rule]]):
    """Builds the syntax tree, with one method for each production of grammar.lark."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._patterns: dict[str, _Pattern] = {}

    def _at(self, node: Any) -> Location:
        return self._source.locate(node.start_pos)

    def _listed(self, meta: Any, *parts: Any) -> tuple[Any, ...]:
        return parts

    steps = conditions = emitted = parameters = arguments = attributes = any_order = _listed

    def start(self, meta: Any, *parts: Rule | None) -> list[Rule]:
        return [part for part in parts if part is not None]

    def rule(
        self, meta: Any, name: lark.Token, about: lark.Token | None, steps: Any, conditions: Any, emitted: Any
    ) -> Rule:
        terms = [*(step.term for step in (*steps, *emitted[:-1])), *(each.test for each in conditions), emitted[-1]]
        for term in terms:
            _check_size(term, f"a line of the rule '{name}'", term.place)
        description = about[1:-1] if about else None
        return Rule(str(name), description, self._at(name), self._source, steps, conditions, emitted[:-1], emitted[-1])

    def pattern(self, meta: Any, name: lark.Token, parameters: tuple[lark.Token, ...], body: Term) -> None:
        _check_size(body, f"the pattern '{name}'", self._at(name))
        for term in body.walk():
            if isinstance(term, Name | Rest) and term.name not in ("_", *parameters):
                raise OpfuseError(f"'{term.name}' is not a parameter of the pattern '{name}'", term.place)
        self._patterns[str(name)] = _Pattern(list(map(str, parameters)), body)

    def step(self, meta: Any, name: lark.Token, term: Term) -> Step:
        return Step(self._at(name), str(name), term)

    keyword = step

    def flag(self, meta: Any, name: lark.Token) -> Step:
        return Step(self._at(name), str(name), Literal(self._at(name), True))

    def condition(self, meta: Any, test: Term, reason: lark.Token | None = None) -> Condition:
        written = self._source.text[meta.start_pos : reason.start_pos if reason else meta.end_pos]
        return Condition(test, reason[1:-1] if reason else None, " ".join(written.split()).removesuffix(" else"))

    def choice(self, meta: Any, *options: Term) -> Term:
        return Choice(self._at(meta), options)

    def optional(self, meta: Any, step: Term) -> Term:
        if not isinstance(step, Call) or not step.arguments or isinstance(step.arguments[0], Rest):
            raise OpfuseError("an optional step needs an op with a first operand to fall back on", step.place)
        return Choice(step.place, (step, step.arguments[0]))

    def operation(self, meta: Any, left: Term, symbol: lark.Token, right: Term) -> Term:
        return Operator(self._at(symbol), (left, right), str(symbol))

    def either(self, meta: Any, left: Term, right: Term) -> Term:
        return Operator(self._at(meta), (left, right), "or")

    def both(self, meta: Any, left: Term, right: Term) -> Term:
        return Operator(self._at(meta), (left, right), "and")

    def negation_of(self, meta: Any, test: Term) -> Term:
        return Operator(self._at(meta), (test,), "not")

    def name(self, meta: Any, name: lark.Token) -> Term:
        return Literal(self._at(name), _WORDS[name]) if name in _WORDS else Name(self._at(name), str(name))

    def number(self, meta: Any, *tokens: lark.Token) -> Term:
        is_integer = tokens[-1].isdigit() and len(tokens[-1]) < 19
        return Literal(self._at(meta), (int if is_integer else float)("".join(tokens)))

    def string(self, meta: Any, token: lark.Token) -> Term:
        return Literal(self._at(token), token[1:-1])

    def items(self, meta: Any, *parts: Term) -> Term:
        return Items(self._at(meta), parts)

    def rest(self, meta: Any, name: lark.Token | None, dots: lark.Token) -> Rest:
        return Rest(self._at(meta), str(name or "_"))

    def call(self, meta: Any, name: lark.Token, given: Any, attributes: Any, any_order: Any) -> Term:
        arguments = tuple(part for part in given if not isinstance(part, Step))
        if name in self._patterns:
            pattern = self._patterns[name]
            if not len(given) == len(arguments) == len(pattern.parameters) or attributes is not None:
                takes = counted(len(pattern.parameters), "argument")
                raise OpfuseError(f"the pattern '{name}' takes {takes} and no attributes", self._at(name))
            expanded = _substitute(pattern.body, dict(zip(pattern.parameters, arguments, strict=True)))
            _check_size(expanded, f"the pattern '{name}'", self._at(name))
            return expanded
        return Call(
            self._at(name),
            str(name),
            arguments,
            {part.name: part.term for part in given if isinstance(part, Step)},
            {part.name: part.term for part in attributes or () if isinstance(part, Step)},
            next((part for part in attributes or () if isinstance(part, Rest)), None),
            any_order is not None,
        )
