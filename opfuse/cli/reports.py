"""The modes of opfuse-opt that read no program: --list-passes and --check-rules."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from opfuse.debug.check_rules import check_rule
from opfuse.passes.common.base import RulePass
from opfuse.passes.registry import CLEANUP, FUSING, LAST, PASSES, PIPELINES
from opfuse.pipeline import load_rules
from opfuse.support.errors import Diagnostic, OpfuseError, counted


def list_passes() -> str:
    def wrapped(text: str) -> str:
        return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="      ", break_on_hyphens=False)

    lines = []
    for name, each in PASSES.items():
        lines += [name, wrapped(" ".join((inspect.getdoc(each) or "").split()))]
        for field in dataclasses.fields(each):
            default = "" if field.default in (dataclasses.MISSING, None, ()) else f" (default: {field.default})"
            about = field.metadata.get("help", getattr(field.type, "__name__", field.type))
            lines.append(wrapped(f"option {field.name.replace('_', '-')}: {about}{default}"))
        if issubclass(each, RulePass):
            lines.append(wrapped(f"rules: {', '.join(rule.name for rule in each.rules())}"))
    for name, passes in PIPELINES.items():
        ending = f"; then {CLEANUP}, alternating with {FUSING} to a fixed point; then {LAST}" * (name == "to-kernels")
        lines += [name, wrapped(f"The pipeline {passes}{ending}.".replace(", ", ",").replace(",", ", "))]
    return "\n".join(lines)


def check_rules(files: Sequence[Path], say: Callable[[object], object]) -> tuple[list[str], bool]:
    """Reports on each rule. Returns the counterexamples, and whether every rule fired and passed."""
    counterexamples, passed = [], True
    for rule in load_rules(list(files)):
        verdict = check_rule(rule)
        if verdict.counterexample is not None:
            counterexamples.append(verdict.counterexample)
            say(OpfuseError(f"the rule '{rule.name}' is wrong: {verdict.fault}", rule.place).quote(rule.source))
        elif not verdict.instances:
            message = f"the rule '{rule.name}' fired on no generated program, so it is unchecked; try --check-each"
            say(OpfuseError(message, rule.place).quote(rule.source))
        else:
            message = f"the rule '{rule.name}' holds on {counted(verdict.instances, 'program')}"
            say(Diagnostic("remark", message, rule.place))
        passed &= verdict.counterexample is None and verdict.instances > 0
    return counterexamples, passed
