"""The apply-rules pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from xdsl.dialects import func

from opfuse.dialects import opf
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.general.unflatten import unflatten_products
from opfuse.rules.driver import Event, Observer, RuleSet, current_observers, observing
from opfuse.rules.parser import parse_rules
from opfuse.rules.syntax import Call, Rule
from opfuse.support.errors import Source

PLUGIN_RULES: list[Rule] = []  # from extend.add_rules
_pipeline_rules: ContextVar[Sequence[Rule]] = ContextVar("users' rules", default=())


@contextmanager
def using_rules(rules: Sequence[Rule]) -> Iterator[None]:
    """Makes apply-rules apply these rules inside the `with` block, in the current thread only."""
    token = _pipeline_rules.set(rules)
    try:
        yield
    finally:
        _pipeline_rules.reset(token)


@dataclass(frozen=True)
class ApplyRules(FunctionPass):
    """Applies the rules given with --rules and those of plug-ins."""

    name = "apply-rules"

    file: str | None = field(default=None, metadata={"help": "a .rules file to apply instead"})

    def run(self, function: func.FuncOp) -> None:
        rules = [*_pipeline_rules.get(), *PLUGIN_RULES] if self.file is None else parse_rules(Source.read(self.file))
        for observer in current_observers():
            observer.given(rules)
        RuleSet(rules).apply(function)
        spanning = RuleSet(list(filter(_spans_a_product, rules)))
        if spanning.rules and _fires_without_reshapes(spanning, function):
            unflatten_products(function)
            RuleSet(rules).apply(function)


def _spans_a_product(rule: Rule) -> bool:
    """Whether the pattern has a matmul and another op, between which a front end may have put a reshape."""
    ops = [term.name for step in rule.steps for term in step.term.walk() if isinstance(term, Call)]
    return len(ops) > 1 and not {"matmul", "opf.matmul"}.isdisjoint(ops)


class _Trial(Observer):
    """Watches rules run on a copy of the function."""

    def __init__(self) -> None:
        self.wants_misses = any(each.wants_misses for each in current_observers())
        self.has_fired = False
        self.misses: list[Event] = []

    def applied(self, event: Event) -> None:
        self.has_fired = True

    def missed(self, event: Event) -> None:
        self.misses.append(event)


def _fires_without_reshapes(rules: RuleSet, function: func.FuncOp) -> bool:
    """Tries the rules on a copy, so that the function keeps its reshapes unless removing them lets a rule fire."""
    kinds = {type(op) for op in function.body.block.ops}
    if not {opf.MatmulOp, opf.ReshapeOp} <= kinds:
        return False
    copy, trial = function.clone(), _Trial()
    with observing([]):
        unflatten_products(copy)
    with observing([trial]):
        rules.apply(copy)
    for observer in () if trial.has_fired else current_observers():
        for miss in trial.misses:  # these may be nearer than any in the function itself
            observer.missed(miss)
    return trial.has_fired
