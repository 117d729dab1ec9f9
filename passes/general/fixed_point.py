"""The loop at the end of to-kernels, which repeats passes until the program stops changing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

_MAX_ITERATIONS = 20  # stopping early is safe: the program is then correct, but less fused


@dataclass(frozen=True)
class FixedPoint:
    """Alternates cleanup and fusion until cleanup changes nothing, since each can create work for the other.

    It is not a pass itself, so that timing, IR printing and checks see each pass inside it.
    """

    cleanup: Sequence[ModulePass]
    fusing: Sequence[ModulePass]

    def passes(self, module: ModuleOp) -> Iterator[ModulePass]:
        for _ in range(_MAX_ITERATIONS):
            before = list(module.walk())
            yield from self.cleanup
            if list(module.walk()) == before:
                return
            yield from self.fusing


Step = ModulePass | FixedPoint


def passes_to_run(steps: Sequence[Step], module: ModuleOp) -> Iterator[ModulePass]:
    """Yields the passes of a pipeline in order.

    Run each on `module` before taking the next: a `FixedPoint` looks at the module to decide whether to go on.
    """
    for step in steps:
        yield from step.passes(module) if isinstance(step, FixedPoint) else [step]
