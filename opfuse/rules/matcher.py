"""Matches a rule's pattern at an op."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

from xdsl.dialects import arith
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.base import Op
from opfuse.dialects.kernel import RegionKernel
from opfuse.dialects.locations import location
from opfuse.rules.checker import root_calls
from opfuse.rules.predicates import constant_number, equals
from opfuse.rules.syntax import Call, Choice, Items, Literal, Name, Rule, Term
from opfuse.rules.vocabulary import find_op_or_class
from opfuse.support.errors import OpfuseError

Bindings = dict[str, Any]

MAX_MATCH_STEPS = 500_000  # for one rule at one op; each commutative op of a pattern can double the search


def could_match(rule: Rule, root: type, producers: Sequence[type]) -> bool:
    """Returns False if the classes of the root op and of its operands' producers rule out a match."""

    def could_be(term: Term, found: type) -> bool:
        if isinstance(term, Name):
            return term.name not in rule.terms or could_be(rule.terms[term.name], found)
        if isinstance(term, Choice):
            return any(could_be(option, found) for option in term.parts)
        if isinstance(term, Call):
            return issubclass(found, find_op_or_class(term.name) or ())
        return not isinstance(term, Literal) or issubclass(found, arith.ConstantOp | opf.ElementwiseOp | opf.ViewOp)

    def could_feed(terms: Sequence[Term]) -> bool:
        if len(producers) > 3:  # too many orders to try
            return all(any(could_be(term, found) for found in producers) for term in terms)
        return not producers or any(all(map(could_be, terms, order)) for order in permutations(producers))

    return any(could_be(call, root) and could_feed(call.arguments) for call in root_calls(rule.steps[-1].term))


def _bind(name: str, value: Any, bindings: Bindings) -> Iterator[Bindings]:
    if name == "_" or (name in bindings and bindings[name] == value):
        yield bindings
    elif name not in bindings:
        yield bindings | {name: value}


class _SearchTooLong(Exception):
    pass


class Matcher:
    """A backtracking search. Each method takes the bindings so far, and yields each way to extend them.

    While `prunes` is set, it skips a permutation of operands that binds all of the rule's constrained names as an
    earlier one did, since the outcome would be the same.
    """

    def __init__(self, rule: Rule) -> None:
        self.prunes = True
        self._rule = rule
        self._steps_left = MAX_MATCH_STEPS
        self._root = Name(rule.place, rule.steps[-1].name)
        self._lines = rule.terms
        self._depth = 0  # the number of ops that the current partial match has
        self._nearest: tuple[int, Term, object] | None = None

    def matches(self, root: Op) -> Iterator[Bindings]:
        """Yields the bindings of each match, in the order in which the alternatives are written."""
        try:
            yield from self.operand(self._root, root.results[0], {})
        except (_SearchTooLong, RecursionError):
            message = (
                f"the rule '{self._rule.name}' is too costly to match at {location(root) or root.name}: "
                "split its pattern into smaller rules"
            )
            raise OpfuseError(message, self._rule.place).quote(self._rule.source) from None

    def _count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _SearchTooLong

    def _miss(self, term: Term, found: object) -> None:
        if self._depth and (self._nearest is None or self._depth > self._nearest[0]):
            self._nearest = (self._depth, term, found)

    @property
    def most_ops_matched(self) -> int:
        return self._nearest[0] if self._nearest else 0

    def nearest_miss(self) -> str | None:
        """Returns a description of where the deepest partial match failed, or None."""
        if self._nearest is None:
            return None
        _, term, found = self._nearest
        if isinstance(found, SSAValue):
            found = f"'{found.op.name}'" if isinstance(found, OpResult) else f"the argument %{found.name_hint}"
        if isinstance(term, Name):
            return f"'{term.name}' ({term.place}) would have to be two different values"
        wanted = f"'{term.name}'" if isinstance(term, Call) else term.value if isinstance(term, Literal) else "another"
        return f"expected {wanted} ({term.place}), found {found}"

    def operand(self, term: Term, value: SSAValue, bindings: Bindings) -> Iterator[Bindings]:
        self._count_step()
        if isinstance(term, Name):
            if term.name in self._lines and term.name not in bindings:
                yield from self.operand(self._lines[term.name], value, bindings | {term.name: value})
            elif bindings.get(term.name, value) is value:
                yield from _bind(term.name, value, bindings)
            else:
                self._miss(term, value)
        elif isinstance(term, Call):
            op_class = find_op_or_class(term.name)
            assert op_class is not None
            # A pattern matches any result of a kernel with a region, but only the first result of another op.
            if (
                isinstance(value, OpResult)
                and isinstance(value.op, op_class)
                and (value.index == 0 or isinstance(value.op, RegionKernel))
            ):
                self._depth += 1
                yield from self._op(term, value.op, bindings)
                self._depth -= 1
            else:
                self._miss(term, value)
        elif isinstance(term, Choice):
            for option in term.parts:
                yield from self.operand(option, value, bindings)
        elif isinstance(term, Literal) and equals(value, term.value):
            yield bindings
        else:
            self._miss(term, value if (number := constant_number(value)) is None else number)

    def _op(self, call: Call, op: Operation, bindings: Bindings) -> Iterator[Bindings]:
        if not isinstance(op, Op):  # a constant
            yield bindings
            return
        fixed = call.arguments[: -1 if call.rest else None]
        operands = list(op.operands)
        if len(operands) < len(fixed) or (len(operands) > len(fixed) and call.rest is None):
            self._miss(call, f"one with {len(operands)} operands")
            return
        any_order = call.any_order or (isinstance(op, opf.TableOp) and op.ROW.commutative)
        orders = permutations(range(len(operands)), len(fixed)) if any_order else [tuple(range(len(fixed)))]
        by_attributes = list(self._attributes(call, op, bindings))
        seen: dict[tuple[int, ...], Bindings] = {}  # holds the bindings, so that no id is reused
        for order in orders if by_attributes else ():
            self._count_step()
            others = [operand for position, operand in enumerate(operands) if position not in order]
            for with_attributes in by_attributes:
                for with_rest in _bind(call.rest.name if call.rest else "_", others, with_attributes):
                    for found in self._operands(fixed, [operands[position] for position in order], with_rest):
                        if any_order and self.prunes:
                            key = tuple(id(found.get(name)) for name in self._rule.constrained_names)
                            if key in seen:
                                continue
                            seen[key] = found
                        yield found

    def _operands(self, terms: Sequence[Term], values: Sequence[SSAValue], bindings: Bindings) -> Iterator[Bindings]:
        if not terms:
            yield bindings
            return
        for extended in self.operand(terms[0], values[0], bindings):
            yield from self._operands(terms[1:], values[1:], extended)

    def _attributes(self, call: Call, op: Op, bindings: Bindings) -> Iterator[Bindings]:
        """Matches the attributes. Those that the pattern omits must be absent: gelu(x) does not match the tanh form."""
        if not (op.properties or call.attributes or call.other_attributes):
            yield bindings
            return
        others = op.options()
        mentioned = [others.pop(name, None) for name in call.attributes]
        is_open = call.name == "elementwise" or (call.rest is not None and call.rest.name == "_")
        if others and call.other_attributes is None and not is_open:
            self._miss(call, f"one with the attribute '{next(iter(others))}'")
            return
        for extended in _bind(call.other_attributes.name if call.other_attributes else "_", others, bindings):
            yield from self._attribute(Items(call.place, tuple(call.attributes.values())), mentioned, extended)

    def _attribute(self, term: Term, value: Any, bindings: Bindings) -> Iterator[Bindings]:
        self._count_step()
        if isinstance(term, Name):
            yield from _bind(term.name, value, bindings)
        elif isinstance(term, Choice):
            for option in term.parts:
                yield from self._attribute(option, value, bindings)
        elif isinstance(term, Literal):
            if value == term.value or (value is None and term.value is False):
                yield bindings
            else:
                self._miss(term, value)
        elif isinstance(term, Items) and isinstance(value, list) and len(value) == len(term.parts):
            if not value:
                yield bindings
                return
            for extended in self._attribute(term.parts[0], value[0], bindings):
                yield from self._attribute(Items(term.place, term.parts[1:]), value[1:], extended)
