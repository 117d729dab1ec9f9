"""Plans a call with new sizes from the plan of an earlier one, going through only one of each set of identical layers.

A growing KV cache has new sizes at every token. Value numbering finds the instructions that must do the same as each
other for any sizes. Only the first of each class is planned again, and the others take its launches with their own
buffers. That holds as long as it allocates the same buffers and passes them to as many launches as before. If it does
not, the whole call is planned.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, pairwise

from xdsl.ir import SSAValue

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Buffer, Launch, Plan, Step
from opfuse.backends.base.planner import Instruction, Planner, Planning, wanted_order
from opfuse.backends.base.views import Layout, View
from opfuse.dialects import launch
from opfuse.dialects.sizes import Dim, Opaque, Size, Symbol
from opfuse.support.errors import OpfuseError

_FEWEST_INSTRUCTIONS = 100  # a shorter function has little to gain
_KEPT_PRECEDENTS = 32  # a model over all its sizes has some 20 wirings

Arguments = Sequence[Layout | int]


class Replanner:
    """Gives the plans that its `Planner` would. Those that differ only in sizes have the same `Plan.wiring`."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._precedents: list[_Precedent] = []  # the latest to have served comes first

    def plan(self, arguments: Arguments, device: DeviceInfo, tuning: Mapping[str, str] | None = None) -> Plan:
        planner, precedents = self._planner, self._precedents
        if len(planner.instructions) < _FEWEST_INSTRUCTIONS or not any(planner.is_resizable):
            return planner.plan(arguments, device, tuning)
        for precedent in precedents:
            if (plan := precedent.resized(arguments, device, tuning or {})) is not None:
                self._precedents = [precedent, *(each for each in precedents if each is not precedent)]
                return plan
        precedent = _Precedent(planner, arguments, device, dict(tuning or {}))
        self._precedents = [precedent, *precedents[: _KEPT_PRECEDENTS - 1]]
        return precedent.plan


class _Outcome:
    """What one instruction added to a plan, and the plan's state before it."""

    __slots__ = ("absorbs", "buffers", "preparations", "step", "unwritten", "was_behind")

    def __init__(self, planning: Planning, instruction: Instruction, unwritten: frozenset[int]) -> None:
        """Plans the instruction."""
        plan = planning.plan
        buffers, steps, preparations = len(plan.buffers), len(plan.steps), len(plan.preparations)
        self.unwritten, self.was_behind = unwritten, plan.is_behind_kernel
        planning.add(instruction)
        self.buffers, self.preparations = range(buffers, len(plan.buffers)), plan.preparations[preparations:]
        self.step = plan.steps[-1] if len(plan.steps) > steps else None
        self.absorbs = instruction.kernel is not None and planning.producer is None

    @property
    def launches(self) -> list[Launch]:
        """They are final only when the next kernel has been planned, since it may absorb them."""
        return self.step.launches if self.step else []

    def is_wired_like(self, other: "_Outcome") -> bool:
        def prepared(outcome: _Outcome) -> list[object]:
            launches = (each for launches in outcome.preparations for each in launches)
            return [(config.variant, config.blocks, config.params, buffers) for config, buffers in launches]

        wires = [[each.buffers for each in outcome.launches] for outcome in (self, other)]
        return wires[0] == wires[1] and self.absorbs == other.absorbs and prepared(self) == prepared(other)


class _Precedent:
    """A whole plan, with the outcome of each instruction."""

    def __init__(self, planner: Planner, arguments: Arguments, device: DeviceInfo, tuning: Mapping[str, str]) -> None:
        self.planner, self.arguments = planner, arguments
        planning, unwritten = planner.start(arguments, device, tuning), frozenset[int]()
        self.outcomes = []
        for instruction in planner.instructions:
            if len(unwritten) != len(planning.plan.unwritten):
                unwritten = frozenset(planning.plan.unwritten)
            self.outcomes.append(_Outcome(planning, instruction, unwritten))
        self.plan, self.views = planning.finish(), planning.views
        self._is_fixed = [not each for each in planner.is_resizable]
        self._fixed = list(compress(arguments, self._is_fixed))

    @cached_property
    def _classes(self) -> "_Classes":
        return _Classes(self)

    def resized(self, arguments: Arguments, device: DeviceInfo, tuning: Mapping[str, str]) -> Plan | None:
        """Returns the plan for these arguments, or None if it would be wired differently from this one."""
        old = self.plan
        if (device, tuning) != (old.device, old.tuning) or list(compress(arguments, self._is_fixed)) != self._fixed:
            return None
        classes = self._classes
        if any(arguments[number] != arguments[first] for number, first in classes.equal_arguments):
            return None
        planning = self.planner.start(arguments, device, tuning, _Views(self.views, classes.views), classes.arguments)
        try:
            outcomes = self._replay(planning)
        except OpfuseError:  # the whole plan has the first error
            return None
        if outcomes is None or not all(outcomes[at].is_wired_like(self.outcomes[at]) for at in classes.firsts):
            return None
        plan = planning.plan
        plan.steps, plan.preparations, plan.wiring = list(old.steps), old.preparations, old.wiring
        plan.workspace_bytes = max(plan.workspace_bytes, old.workspace_bytes)
        for position, first in classes.steps:
            own, new = old.steps[position], outcomes[first].step
            assert new is not None
            launches = [Launch(a.config, b.buffers) for a, b in zip(new.launches, own.launches, strict=True)]
            facts = new.flops, new.bytes, new.choice, new.slow_path
            plan.steps[position] = Step(new.name, own.place, launches, own.lines, *facts)
        return plan

    def _replay(self, planning: Planning) -> dict[int, _Outcome] | None:
        """Plans the instructions that the classes name, and takes the state between them from this plan."""
        plan, old, outcomes = planning.plan, self.plan, {}
        for at, gap, copied in self._classes.replayed:
            before = self.outcomes[at]
            plan.buffers += old.buffers[len(plan.buffers) : before.buffers.start]
            for number, source in copied:
                plan.buffers[number] = plan.buffers[source]
            if old.workspace_buffer is not None and old.workspace_buffer < len(plan.buffers):
                plan.workspace_buffer = old.workspace_buffer
            plan.unwritten, plan.is_behind_kernel = set(before.unwritten), before.was_behind
            if gap:  # what lies between is not this instruction's to absorb
                planning.producer = None
            instruction = self.planner.instructions[at]
            outcomes[at] = outcome = _Outcome(planning, instruction, before.unwritten)
            if outcome.buffers != before.buffers:
                return None
            if not all(_is_like(plan.buffers[number], old.buffers[number]) for number in outcome.buffers):
                return None
            result = instruction.result
            if result is not None and planning.views[result].buffer != self.views[result].buffer:
                return None
        is_returned_alike = list(map(_buffer_of, plan.results)) == list(map(_buffer_of, old.results))
        return outcomes if is_returned_alike else None


def _buffer_of(result: View | int) -> int | None:
    return result.buffer if isinstance(result, View) else None


def _is_like(new: Buffer | None, old: Buffer | None) -> bool:
    """Whether one buffer can stand in the other's place: a call allocates both, or they have the same contents."""
    if new is None or old is None or new.is_per_call or old.is_per_call:
        return new is old or (new is not None and old is not None and new.is_per_call == old.is_per_call)
    contents = [each.contents is not None and each.contents.tobytes() for each in (new, old)]
    return (new.element, new.count, contents[0]) == (old.element, old.count, contents[1])


class _Views(dict[SSAValue, View]):
    """The views of a replay. One that it has not planned is the precedent's, or is like the first of its class."""

    def __init__(self, old: Mapping[SSAValue, View], firsts: Mapping[SSAValue, SSAValue]) -> None:
        self._old, self._firsts = old, firsts

    def __missing__(self, value: SSAValue) -> View:
        old, first = self._old[value], self._firsts.get(value)
        return old if first is None else self[first].in_buffer(old.buffer)


class _Classes:
    """Sorts what a precedent's sizes can change into classes, whose members have the same layouts for any sizes.

    Arguments are taken to be alike if they were in the precedent's call.
    """

    def __init__(self, precedent: _Precedent) -> None:
        self._precedent, self._instructions = precedent, precedent.planner.instructions
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[object, int] = {}  # the class of each value and factor that can change
        self.views: dict[SSAValue, SSAValue] = {}  # from each view that can change to the first of its class
        self.equal_arguments: list[tuple[int, int]] = []
        self.arguments: list[int] = []  # the first of each class
        self._number_arguments()
        firsts: dict[Hashable, int] = {}
        first_of = {at: firsts.setdefault(key, at) for at, key in self._keys()}
        for at, first in first_of.items():
            if (result := self._instructions[at].result) is not None:
                self.views[result] = self._instructions[first].result or result
        self.firsts = sorted(firsts.values())
        positions = {id(step): position for position, step in enumerate(precedent.plan.steps)}
        outcomes = precedent.outcomes
        self.steps = [(positions[id(outcomes[at].step)], to) for at, to in first_of.items() if outcomes[at].launches]
        self.replayed = list(self._schedule(first_of))

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _number_arguments(self) -> None:
        planner, firsts = self._precedent.planner, dict[int, int]()
        for number, layout in compress(enumerate(self._precedent.arguments), planner.is_resizable):
            argument, _, symbols = planner.parameters[number]
            own = self._of[argument] = self._number(argument.type, layout)
            self._of |= {symbol: self._number(own, symbol.axis) for symbol in symbols}
            if (first := firsts.setdefault(own, number)) == number:
                self.arguments.append(number)
            else:
                self.equal_arguments.append((number, first))
            self.views[argument] = planner.parameters[first][0]

    def _size(self, size: Dim) -> Hashable:
        """Returns a static size as it is, and otherwise a tuple that stands for its class."""
        if isinstance(size, int) or size.constant is not None:
            return size if isinstance(size, int) else size.constant
        if size not in self._of:
            terms = ((*map(self._factor, factors), coefficient) for factors, coefficient in size.terms.items())
            self._of[size] = self._number("size", *terms)
        return (self._of[size],)

    def _factor(self, factor: Symbol | Opaque) -> Hashable:
        for node in factor.post_order(self._of.__contains__) if isinstance(factor, Opaque) else ():
            self._of[node] = self._number(node.function, self._size(node.left), self._size(node.right))
        return self._of.get(factor, factor)  # a constant argument's size is a class of its own

    def _operand(self, held: SSAValue | Size) -> Hashable:
        if isinstance(held, Size):
            return self._size(held)
        return (self._of[held],) if held in self._of else self._precedent.views[held].in_buffer(0)

    def _keys(self) -> Iterator[tuple[int, Hashable]]:
        """Yields the position of each instruction that new sizes can affect, with the key of its class."""
        precedent, kernels = self._precedent, dict[int, tuple[Hashable, bool]]()
        for at, (each, outcome) in enumerate(zip(self._instructions, precedent.outcomes, strict=True)):
            in_place = [precedent.planner.in_place[each.result]] if each.result in precedent.planner.in_place else []
            operands = *map(self._operand, [*each.operands, *in_place]), *map(self._size, each.shape)
            can_change = any(isinstance(operand, tuple) for operand in operands)
            if each.kernel is not None:
                kernels[at] = (each.kernel, operands, *(config for config, _ in outcome.launches)), can_change
            elif each.result is None:
                yield at, "return"
            elif can_change:
                view, op = precedent.views[each.result], each.op
                order = wanted_order(op.result) if isinstance(op, launch.AllocOp) else ()
                how = len(outcome.buffers), len(outcome.launches), view.buffer in outcome.buffers, *order
                self._of[each.result] = self._number(type(op), *op.properties.values(), view.element, operands, how)
                yield at, self._of[each.result]
        self._neighbours: dict[int, list[int]] = {at: [at] for at in kernels}  # that may be planned as one kernel
        for before, at in pairwise(kernels):
            if self._may_absorb(self._instructions[at], self._instructions[before]):
                self._neighbours[before].append(at)
                self._neighbours[at].insert(0, before)
        for at, near in self._neighbours.items():
            if any(kernels[each][1] for each in near):
                absorptions = (precedent.outcomes[each].absorbs for each in near)
                yield at, (near.index(at), *(kernels[each][0] for each in near), *absorptions)

    def _may_absorb(self, kernel: Instruction, producer: Instruction) -> bool:
        assert kernel.kernel is not None and producer.kernel is not None
        views, read = self._precedent.views, (kernel.operands[each] for each in kernel.kernel.absorbing)
        outputs = producer.operands[-producer.kernel.outputs :]
        written = [views[each].buffer for each in outputs if not isinstance(each, Size)]
        return any(not isinstance(each, Size) and views[each].buffer in written for each in read)

    def _schedule(self, first_of: Mapping[int, int]) -> Iterator[tuple[int, bool, list[tuple[int, int]]]]:
        """Yields each instruction to replay, whether a launch was skipped just before it, and the buffers to copy.

        Those are the skipped buffers that can change, each with its counterpart in the first of its class.
        """
        outcomes, wanted = self._precedent.outcomes, set(self.firsts)
        for at in filter(self._neighbours.__contains__, self.firsts):
            wanted.update(each for each in self._neighbours[at] if each >= at or not outcomes[each].absorbs)
        gap, copied = False, list[tuple[int, int]]()
        for at, outcome in enumerate(outcomes):
            if at in wanted:
                yield at, gap, copied
                gap, copied = False, []
            else:
                gap |= at in self._neighbours or bool(outcome.launches)
                if at in first_of:
                    buffers, source = self._precedent.plan.buffers, outcomes[first_of[at]].buffers
                    own, firsts = ([number for number in each if buffers[number]] for each in (outcome.buffers, source))
                    copied += zip(own, firsts, strict=True)
