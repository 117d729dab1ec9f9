"""Things that watch a pipeline run."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from opfuse.backends.registry import backend_for
from opfuse.dialects import launch
from opfuse.passes.common.base import is_built_in_pass, is_built_in_rule
from opfuse.rules.checker import root_calls
from opfuse.rules.driver import Event, Observer
from opfuse.rules.syntax import Rule
from opfuse.support.errors import Diagnostic, OpfuseError
from opfuse.text.verify import verify


class Instrument(Observer):
    def before_pass(self, each: ModulePass, module: ModuleOp) -> None:
        pass

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        pass

    def after_pipeline(self) -> None:
        pass


class VerifyEach(Instrument):
    def __init__(self, skip_built_in: bool = False) -> None:
        self._skip_built_in = skip_built_in

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        if self._skip_built_in and is_built_in_pass(each):
            return
        try:
            verify(module)
        except OpfuseError as error:
            raise OpfuseError(f"after the pass '{each.name}': {error.message}", error.location) from None


class Remarks(Instrument):
    """Reports each rewrite, why a rule that nearly matched did not fire, and the slow paths of a lowered module.

    A built-in rule is reported only if it has a description and, for a miss, a reason after `else`. A user's
    rule may still fire in a later pass, so its misses are reported at the end.
    """

    wants_misses = True

    def __init__(self, report: Callable[[Diagnostic], object]) -> None:
        self._report = report
        self._misses: dict[object, Diagnostic] = {}
        self._settled: set[object] = set()  # some passes run twice, and meet what they made or refused
        self._was_lowered = False
        self._users_misses: dict[object, Event] = {}  # the nearest at each place
        self._given: dict[object, Rule] = {}
        self._fired: set[object] = set()

    def given(self, rules: Sequence[Rule]) -> None:
        self._given |= {_identity(rule): rule for rule in rules}

    def before_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self._was_lowered = launch.TARGET_STAMP in module.attributes

    def applied(self, event: Event) -> None:
        self._settled.add(_purpose(event))
        self._fired.add(_identity(event.rule))
        if event.rule.description or not is_built_in_rule(event.rule):
            self._report(_remark(event, "was", ""))

    def missed(self, event: Event) -> None:
        assert event.miss is not None
        if not is_built_in_rule(event.rule):
            nearest = self._users_misses.setdefault(key := (event.place, _identity(event.rule)), event)
            self._users_misses[key] = max(nearest, event, key=_progress)
        elif event.rule.description and event.miss.is_explained:
            # Of several rules with one purpose, the last is the most general.
            self._misses[_purpose(event)] = _remark(event, "was not", f": {event.miss.reason}")

    def after_pipeline(self) -> None:
        remarks: dict[object, Diagnostic] = {}
        for event in self._users_misses.values():
            assert event.miss is not None
            is_near = 2 * _progress(event)[0] >= event.rule.least_ops  # or a common root op would bury the rest
            if is_near and _purpose(event) not in self._settled:
                remarks[_purpose(event)] = _remark(event, "was not", f": {event.miss.reason}")
        for remark in remarks.values():
            self._report(remark)
        for identity, rule in self._given.items():
            if identity not in self._fired:
                misses = [each for each in self._users_misses.values() if _identity(each.rule) == identity]
                self._report(_never_fired(rule, max(misses, key=_progress, default=None)))

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        for purpose, remark in self._misses.items():
            if purpose not in self._settled:
                self._report(remark)
        self._settled.update(self._misses)
        self._misses.clear()
        if isinstance(target := module.attributes.get(launch.TARGET_STAMP), StringAttr) and not self._was_lowered:
            with suppress(OpfuseError):  # only a call's own sizes may suit the program
                for plan in backend_for(target.data).main_plans(module, target.data):
                    for remark in dict.fromkeys(plan.slow_paths()):
                        self._report(remark)


def _identity(rule: Rule) -> object:
    return rule.name, rule.place  # and not the object, since apply-rules parses its `file` for each function


def _progress(event: Event) -> tuple[float, int]:
    assert event.miss is not None
    return event.miss.progress


def _never_fired(rule: Rule, nearest: Event | None) -> Diagnostic:
    if nearest is None or nearest.miss is None:
        roots = " or ".join(dict.fromkeys(f"'{call.name}'" for call in root_calls(rule.steps[-1].term)))
        reason = f"no op was left for its last line, {roots}, to match"
    else:
        at = f" at {nearest.place}" if nearest.place else ""
        reason = f"its nearest miss is the '{nearest.op_name}'{at}: {nearest.miss.reason}"
    return Diagnostic("remark", f"the rule '{rule.name}' never fired; {reason}", rule.place)


def _purpose(event: Event) -> object:
    return event.place, event.rule.description or event.rule.name


def _remark(event: Event, verb: str, reason: str) -> Diagnostic:
    message = f"'{event.op_name}' {verb} {event.rule.description or 'rewritten'}{reason} [{event.rule.name}]"
    return Diagnostic("remark", message, event.place)


class PrintIr(Instrument):
    """`before` and `after` hold names of passes, or "all"."""

    def __init__(
        self,
        show: Callable[[ModuleOp], str],
        write: Callable[[str], object],
        before: Collection[str],
        after: Collection[str],
        only_changes: bool,
    ) -> None:
        self._show, self._write = show, write
        self._before, self._after, self._only_changes = before, after, only_changes
        self._previous = ""

    def before_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self._previous = self._show(module) if self._only_changes else ""
        if "all" in self._before or each.name in self._before:
            self._write(f"// -----// IR Dump Before {each.name} //----- //\n{self._show(module)}\n")

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        if ("all" in self._after or each.name in self._after) and (text := self._show(module)) != self._previous:
            self._write(f"// -----// IR Dump After {each.name} //----- //\n{text}\n")


class Timing(Instrument):
    def __init__(self) -> None:
        self._seconds: list[tuple[str, float]] = []
        self._start = 0.0

    def start(self) -> None:
        self._start = time.perf_counter()

    def stop(self, name: str) -> None:
        self._seconds.append((name, time.perf_counter() - self._start))

    def before_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self.start()

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self.stop(each.name)

    def report(self) -> str:
        total = sum(seconds for _, seconds in self._seconds)
        rows = [*self._seconds, ("total", total)]
        lines = (f"{seconds:9.4f} s {seconds / (total or 1):7.1%}  {name}" for name, seconds in rows)
        return "\n".join(["=== Execution time report ===", *lines])


class Statistics(Instrument):
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._hits: Counter[str] = Counter()
        self._ops_before = 0

    def before_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self._ops_before = _count_ops(module)
        self._hits.clear()

    def applied(self, event: Event) -> None:
        self._hits[event.rule.name] += 1

    def after_pass(self, each: ModulePass, module: ModuleOp) -> None:
        self._lines.append(f"{each.name}: {self._ops_before} ops -> {_count_ops(module)}")
        self._lines += (f"{count:6}  {name}" for name, count in self._hits.most_common())

    def report(self) -> str:
        return "\n".join(["=== Pass statistics report ===", *self._lines])


def _count_ops(module: ModuleOp) -> int:
    """Those directly in functions, less their returns."""
    return sum(len(block.ops) - 1 for op in module.ops for region in op.regions for block in region.blocks)
