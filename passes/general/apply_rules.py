"""The apply-rules pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from xdsl.dialects import func

from opfuse.passes.common.base import FunctionPass
from opfuse.rules.driver import RuleSet
from opfuse.rules.parser import parse_rules
from opfuse.rules.syntax import Rule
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
        RuleSet(rules).apply(function)
