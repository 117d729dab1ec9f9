"""The syntax tree of a .rules file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opfuse.support.errors import Location, Source


@dataclass(frozen=True, eq=False)
class Term:
    place: Location

    def children(self) -> tuple[Term, ...]:
        return ()

    def walk(self) -> Iterator[Term]:
        yield self
        for child in self.children():
            yield from child.walk()


@dataclass(frozen=True, eq=False)
class Name(Term):
    name: str  # `_` matches anything and binds nothing


@dataclass(frozen=True, eq=False)
class Literal(Term):
    value: Any


@dataclass(frozen=True, eq=False)
class Rest(Term):
    """`others...`: the remaining operands or attributes."""

    name: str


@dataclass(frozen=True, eq=False)
class Compound(Term):
    parts: tuple[Term, ...]

    def children(self) -> tuple[Term, ...]:
        return self.parts


class Choice(Compound):
    """Alternatives, `a | b`. An optional op `f(x)?` is parsed as `f(x) | x`."""


class Items(Compound):
    """A list, `[a, b]`."""


@dataclass(frozen=True, eq=False)
class Operator(Compound):
    symbol: str


@dataclass(frozen=True, eq=False)
class Call(Term):
    """An op, a class of ops, a predicate or a builder, with its arguments."""

    name: str
    arguments: tuple[Term, ...]
    keywords: dict[str, Term] = field(default_factory=dict)
    attributes: dict[str, Term] = field(default_factory=dict)
    other_attributes: Rest | None = None
    any_order: bool = False

    @cached_property
    def rest(self) -> Rest | None:
        last = self.arguments[-1] if self.arguments else None
        return last if isinstance(last, Rest) else None

    def children(self) -> tuple[Term, ...]:
        others = () if self.other_attributes is None else (self.other_attributes,)
        return (*self.arguments, *self.keywords.values(), *self.attributes.values(), *others)


@dataclass(frozen=True, eq=False)
class Step:
    """A binding, `name = term`."""

    place: Location
    name: str
    term: Term


@dataclass(frozen=True, eq=False)
class Condition:
    test: Term
    reason: str | None  # the text after `else`
    text: str  # the test as it was written


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    description: str | None  # completes "the op was ...", in remarks
    place: Location
    source: Source
    steps: tuple[Step, ...]  # the last is the root, which the rule replaces
    conditions: tuple[Condition, ...]
    definitions: tuple[Step, ...]  # the bindings in the `emit` clause
    emitted: Term

    @cached_property
    def terms(self) -> dict[str, Term]:
        """The pattern bound to each name of the `match` clause."""
        return {step.name: step.term for step in self.steps}

    @cached_property
    def constrained_names(self) -> tuple[str, ...]:
        """Returns the names that decide whether a match is accepted: those in a condition or twice in the pattern."""

        def names_in(terms: Iterable[Term]) -> list[str]:
            return [each.name for term in terms for each in term.walk() if isinstance(each, Name | Rest)]

        repeated = [name for name, count in Counter(names_in(self.terms.values())).items() if count > 1]
        return tuple({*repeated, *names_in(condition.test for condition in self.conditions)})

    @cached_property
    def least_ops(self) -> int:
        """The number of ops in the pattern's smallest alternative."""
        counts: dict[str, int] = {}

        def count(term: Term) -> int:
            if isinstance(term, Name):
                return counts.pop(term.name, 0)  # a line that is used twice is matched once
            if isinstance(term, Choice):
                before, options = dict(counts), []
                for option in term.parts:
                    counts.update(before)
                    options.append(count(option))
                return min(options)
            return 1 + sum(map(count, term.arguments)) if isinstance(term, Call) else 0

        for step in self.steps:
            counts[step.name] = count(step.term)
        return counts[self.steps[-1].name]
