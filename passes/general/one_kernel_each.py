"""Gives each op its own kernel, so that a program can run on a device whatever pipeline it went through."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func

from opfuse.passes.common.base import FunctionPass, RulePass
from opfuse.rules.syntax import Call, Rule


def is_fusing(rule: Rule) -> bool:
    """Whether a built-in rule combines several ops, as opposed to turning one op into kernels.

    A rule does so if its pattern spans several ops, or if it rewrites an op that is a kernel already.
    """
    matched = [term for step in rule.steps for term in step.term.walk() if isinstance(term, Call)]
    is_nested = any(isinstance(term, Call) for op in matched for operand in op.arguments for term in operand.walk())
    return len(rule.steps) > 1 or is_nested or any(op.name.startswith("kernel.") for op in matched)


@dataclass(frozen=True)
class OneKernelEach(FunctionPass):
    """Runs the passes that make kernels, without their fusing rules. Existing kernels stay as they are."""

    name = "one-kernel-each"

    passes: Sequence[type[RulePass]]

    def run(self, function: func.FuncOp) -> None:
        for pass_class in self.passes:
            pass_class(skip=tuple(rule.name for rule in pass_class.rules() if is_fusing(rule))).run(function)
