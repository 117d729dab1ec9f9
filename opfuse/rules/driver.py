"""The greedy rewrite driver: applies rules to a function until it reaches a fixed point."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op
from opfuse.dialects.locations import location
from opfuse.rules.evaluator import emit, evaluate
from opfuse.rules.matcher import Bindings, Matcher, could_match
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.syntax import Condition, Rule
from opfuse.support.collector import collector_paused
from opfuse.support.errors import Location, OpfuseError

# A chain of this many rewrites, each of the previous one's output, is reported as a loop.
MAX_GENERATIONS = 100


class Declined(VerifyException):
    """Raised by a builder that finds that its rule does not apply. A message, if any, serves as an `else` text."""


@dataclass(frozen=True)
class Miss:
    """The reason that a rule did not apply at an op."""

    conditions_met: int
    reason: str
    is_explained: bool = False  # whether the reason is the rule's `else` text
    ops_matched: int | None = None  # how many of the pattern's ops, if the pattern itself failed

    @property
    def progress(self) -> tuple[float, int]:
        """Orders the misses of one rule: the nearest is the greatest."""
        return math.inf if self.ops_matched is None else self.ops_matched, self.conditions_met


@dataclass(frozen=True)
class Event:
    """An attempt to apply a rule at an op."""

    rule: Rule
    op_name: str
    place: Location | None
    function: func.FuncOp
    miss: Miss | None = None


class Observer:
    wants_misses = False  # off by default, since explaining misses is slow

    def given(self, rules: Sequence[Rule]) -> None:
        """Called with the user's rules, before they are applied to a function."""

    def applied(self, event: Event) -> None:
        """Called after each rewrite."""

    def missed(self, event: Event) -> None:
        """Called at the fixed point, for each rule that nearly matched an op that remains."""


_observers: ContextVar[Sequence[Observer]] = ContextVar("observers", default=())


def current_observers() -> Sequence[Observer]:
    return _observers.get()


@contextmanager
def observing(observers: Sequence[Observer]) -> Iterator[None]:
    token = _observers.set(observers)
    try:
        yield
    finally:
        _observers.reset(token)


def first_failure(rule: Rule, bindings: Bindings) -> Condition | None:
    return next((condition for condition in rule.conditions if not evaluate(condition.test, bindings)), None)


class RuleSet:
    """Rules in order of priority, indexed by the type of the root op and the types of its operands' producers."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        self._index: dict[tuple[type, ...], list[Rule]] = {}

    def rules_for(self, op: Op, near_misses: bool) -> list[Rule]:
        key = (type(op), *(() if near_misses else (type(operand.owner) for operand in op.operands)))
        if key not in self._index:
            self._index[key] = [rule for rule in self.rules if could_match(rule, key[0], key[1:])]
        return self._index[key]

    def apply(self, function: func.FuncOp) -> None:
        if self.rules:
            with collector_paused():
                _Driver(self, function).to_fixed_point()


class _Driver:
    def __init__(self, rules: RuleSet, function: func.FuncOp) -> None:
        self._rules = rules
        self._function = function
        self._observers = _observers.get()
        self._explains = any(observer.wants_misses for observer in self._observers)
        self._generations: Counter[Operation] = Counter()  # the length of the rewrite chain behind each op
        self._recent: deque[Rule] = deque(maxlen=MAX_GENERATIONS // 2)
        self._misses: list[Event] = []

    def to_fixed_point(self) -> None:
        while self._sweep():  # by dropping a use, a rewrite can enable a rule at a distant op
            self._misses.clear()
        for observer in self._observers:
            for miss in self._misses:
                observer.missed(miss)

    def _sweep(self) -> bool:
        """Visits the ops in order, and each changed op at once. Returns whether any rule applied."""
        block = self._function.body.block
        stack = [*iter(block.ops)][::-1]  # without `iter`, xDSL walks the block once more to count its ops
        queued = set(stack)
        changed = False
        while stack:
            op = stack.pop()
            queued.discard(op)
            is_present = op.parent is block  # and not erased, or in an unknown op's region
            if not is_present or not isinstance(op, Op) or not (rewrite := self._rewrite(op)):
                continue
            changed = True
            generation = self._generations.pop(op, 0) + 1
            if generation > MAX_GENERATIONS:
                raise _loop_error(self._recent, op)
            for other in reversed(rewrite.inserted + rewrite.touched):
                if other not in queued:
                    self._generations[other] = max(generation, self._generations[other])
                    queued.add(other)
                    stack.append(other)
        return changed

    def _rewrite(self, op: Op) -> Rewrite | None:
        for rule in self._rules.rules_for(op, self._explains):
            try:
                outcome = try_rule(rule, op, self._explains)
            except OpfuseError as error:
                error.quote(rule.source)
                raise
            if isinstance(outcome, Rewrite):
                self._recent.append(rule)
                for observer in self._observers:
                    observer.applied(Event(rule, op.name, location(op), self._function))
                return outcome
            if outcome is not None and self._explains:
                self._misses.append(Event(rule, op.name, location(op), self._function, outcome))
        return None


def try_rule(rule: Rule, op: Op, explains: bool = False) -> Rewrite | Miss | None:
    """Applies the rule at the op and returns the rewrite. Otherwise returns why the closest match failed, or None."""
    nearest: Miss | None = None
    matcher = Matcher(rule)
    for bindings in matcher.matches(op):
        if failed := first_failure(rule, bindings):
            reason = failed.reason or f"'{failed.text}' does not hold"
            miss = Miss(rule.conditions.index(failed), reason, is_explained=failed.reason is not None)
        else:
            rewrite = Rewrite(op, [bindings[name] for name in rule.terms if name in bindings])
            try:
                values = emit(rule, bindings, rewrite)
            except VerifyException as error:
                rewrite.undo()
                matcher.prunes &= isinstance(
                    error, Declined
                )  # another order of the same operands may give the right type
                miss = Miss(
                    len(rule.conditions), str(error), is_explained=isinstance(error, Declined) and bool(error.args)
                )
            else:
                rewrite.replacement = values
                rewrite.replace(op, [*values, *[None] * (len(op.results) - len(values))])
                return rewrite
        if nearest is None or miss.conditions_met > nearest.conditions_met:
            nearest = miss
    if nearest is None and explains and (stopped := matcher.nearest_miss()):
        return Miss(0, stopped, ops_matched=matcher.most_ops_matched)
    return nearest


def _loop_error(recent: Iterable[Rule], op: Operation) -> OpfuseError:
    looping = sorted(set(recent), key=lambda rule: (rule.place.file, rule.place.line, rule.place.column))
    names = " and ".join(f"'{rule.name}'" for rule in looping)
    subject = f"the rules {names} loop" if len(looping) > 1 else f"the rule {names} loops"
    message = f"{subject}: the op at {location(op)} was rewritten {MAX_GENERATIONS} times"
    return OpfuseError(message, looping[0].place).quote(looping[0].source)
