"""`opfuse.Pipeline`, which runs passes on a module."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.backends.registry import DEFAULT_TARGET
from opfuse.debug.check_each import CheckEach
from opfuse.debug.instruments import Instrument, Remarks, VerifyEach
from opfuse.dialects.launch import VERSION_STAMP
from opfuse.layers import run_by_layers
from opfuse.passes.common.base import is_built_in_pass
from opfuse.passes.general.apply_rules import ApplyRules, using_rules
from opfuse.passes.general.fixed_point import FixedPoint, Step, passes_to_run
from opfuse.passes.pipeline_parser import parse_pipeline
from opfuse.passes.registry import PASSES
from opfuse.rules.driver import observing
from opfuse.rules.parser import parse_rules
from opfuse.rules.sources import RuleList, read_rules
from opfuse.rules.syntax import Rule
from opfuse.support.errors import Diagnostic, Location, OpfuseError, Source, quoting
from opfuse.text.module import make_context, source_of
from opfuse.text.verify import verify

PassList = str | ModulePass | Sequence[str | ModulePass]


def load_rules(given: RuleList) -> list[Rule]:
    """Parses rules from files or text."""
    return [rule for source in read_rules(given) for rule in parse_rules(source)]


def _keeps_signatures(step: Step) -> bool:
    """Whether the step is one of opfuse's own that changes only the ops in a function that is already imported."""
    is_own = isinstance(step, FixedPoint) or is_built_in_pass(step)
    return is_own and not (isinstance(step, ModulePass) and step.name.startswith("lower-to-"))


def _text_of(entry: str | ModulePass) -> str | None:
    """Returns an entry of a list of passes as text, or None for a pass that is not registered."""
    if isinstance(entry, str):
        return entry
    return str(entry.spec()) if PASSES.get(entry.name) is type(entry) else None


def _apply(pass_: ModulePass, context: Context, module: ModuleOp) -> None:
    """Runs a pass. An exception in a user's pass becomes an OpfuseError at the line of its file that raised it."""
    try:
        pass_.apply(context, module)
    except Exception as error:
        if isinstance(error, OpfuseError) or is_built_in_pass(pass_):
            raise
        frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is this function's
        places = [
            Location(frame.filename, frame.lineno or 1, 1) for frame in frames if frame.filename == frames[0].filename
        ]
        message = f"the pass '{pass_.name}' raised {type(error).__name__}: {error}"
        raise OpfuseError(message, places[-1] if places else None) from error


class Pipeline:
    """A sequence of passes to run on a module.

    `passes` is a text such as "fuse-gemm,dce", or a list of such texts and xDSL passes.
    `target` is what lowering passes such as lower-to-cuda lower for, unless the text gives them their own.
    `rules` are applied at each apply-rules in the pipeline. If it has none, they are applied before the first pass.
    `check_each` interprets the program after every rewrite, and raises at the first rewrite that changes a result.
    `remarks` is called with a line of text for each fusion that was made or missed, and for each slow path.
    """

    def __init__(
        self,
        passes: PassList = "to-kernels",
        *,
        target: str = DEFAULT_TARGET,
        rules: RuleList | Sequence[Source] = (),
        check_each: bool = False,
        remarks: Callable[[str], object] | None = None,
    ) -> None:
        if remarks is not None and not callable(remarks):
            raise OpfuseError(f"expected remarks to be a function of a line, such as print, got {remarks!r}")
        self._rule_sources, self._target = read_rules(rules), target
        self._rules = [rule for source in self._rule_sources for rule in parse_rules(source)]
        self._passes: list[Step] = []
        self._entries: list[Any] = list(passes) if isinstance(passes, list | tuple) else [passes]
        for entry in self._entries:
            if isinstance(entry, str):
                self._passes += parse_pipeline(entry, {"target": target})
            elif isinstance(entry, ModulePass):
                if not hasattr(entry, "name"):
                    raise OpfuseError(f"expected {type(entry).__name__} to have a name such as 'count-ops'")
                self._passes.append(entry)
            else:
                raise OpfuseError(f"expected the name of a pass or an xDSL ModulePass object, got {entry!r}")
        if self._rules and ApplyRules() not in self._passes:
            self._passes.insert(0, ApplyRules())
        self._check_each, self._remarks = check_each, remarks
        self._is_watched = bool(check_each) or remarks is not None

    def run(self, module: ModuleOp) -> None:
        """Rewrites the module in place."""
        self._run(module, [])

    def _run_by_layers(self, module: ModuleOp) -> None:
        """Like `run`, on a verified module of one function. Identical layers go through the built-in passes once."""
        if self._is_watched or not all(map(_keeps_signatures, self._passes)) or VERSION_STAMP in module.attributes:
            self.run(module)
            return
        first = list(takewhile(lambda step: not getattr(step, "SPANS_LAYERS", False), self._passes))
        if first:
            run_by_layers(module, partial(self._run_steps, first, []))
        self._run_steps(self._passes[len(first) :], [], module)

    def _texts(self) -> list[str | None]:
        return list(map(_text_of, self._entries))

    def _report_remark(self, remark: Diagnostic) -> None:
        if self._remarks:
            self._remarks(str(remark))

    def _run(self, module: ModuleOp, instruments: Sequence[Instrument]) -> None:
        """Runs the passes, and notifies `instruments` before and after each pass and at each rewrite."""
        if not isinstance(module, ModuleOp):
            raise OpfuseError(f"expected a module, got {type(module).__name__}; opfuse.parse makes one from text")
        with quoting(source_of(module)):
            verify(module)
        self._run_steps(self._passes, instruments, module)

    def _run_steps(self, steps: Sequence[Step], instruments: Sequence[Instrument], module: ModuleOp) -> None:
        context = make_context()
        with quoting(source_of(module)):
            instruments = [*instruments, VerifyEach(skip_built_in=True)]
            if self._remarks:
                instruments.append(Remarks(self._report_remark))
            if self._check_each:
                instruments.append(CheckEach(module))
            with observing(instruments), using_rules(self._rules):
                for pass_ in passes_to_run(steps, module):
                    for instrument in reversed(instruments):
                        instrument.before_pass(pass_, module)
                    _apply(pass_, context, module)
                    for instrument in instruments:
                        instrument.after_pass(pass_, module)
            for instrument in instruments:
                instrument.after_pipeline()
