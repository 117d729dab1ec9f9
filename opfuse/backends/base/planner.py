"""Plans one call of a lowered function: its buffers, views and launches, for the arguments' real layouts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from xdsl.dialects import arith, func, tensor
from xdsl.ir import Operation, SSAValue

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.base.in_place import buffers_in_place
from opfuse.backends.base.plan import Buffer, Plan, Step
from opfuse.backends.base.plan_cache import KernelPlanner, Planned
from opfuse.backends.base.views import Layout, View, contiguous_strides
from opfuse.dialects import donation, launch, opf
from opfuse.dialects.kernel import AttentionSpec
from opfuse.dialects.locations import error_at, location, origins
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Evaluator, Shape, Size
from opfuse.dialects.values import constant_bits, element, is_index, is_tensor, rank
from opfuse.reference.inputs import choose_sizes, open_symbols
from opfuse.support.errors import Location, OpfuseError

_LARGE = 4096  # the size of every `?` in the main plan


@dataclass
class Instruction:
    """An op that makes a tensor, runs a kernel or returns, with what can be worked out before any call."""

    op: Operation
    operands: list[SSAValue | Size]
    place: Location | None
    result: SSAValue | None = None
    shape: Shape = ()
    kernel: KernelPlanner | None = None
    lines: Sequence[int] = ()
    latest: tuple[object, View, list[Buffer | None]] | None = None  # its last operands, view and new buffers


class Planner:
    def __init__(
        self,
        function: func.FuncOp,
        library: KernelLibrary,
        donations: Mapping[int, int] | None = None,
        constants: Sequence[Layout | int] = (),
    ) -> None:
        """`donations` maps the position of a result to that of the donated argument that must end up holding it.

        `constants` are the function's last arguments, which a call leaves out.
        """
        self._function, self._library, self._constants = function, library, constants
        self._shapes = Shapes.of_function(function)
        self.donations = donations or {}
        self.in_place = buffers_in_place(function, self.donations)
        self.parameters = [(argument, element(argument), open_symbols(argument)) for argument in function.args]
        self._symbols = [(argument.index, symbol) for argument, _, symbols in self.parameters for symbol in symbols]
        self.is_resizable = [bool(symbols) for *_, symbols in self.parameters[: len(function.args) - len(constants)]]
        self.instructions = list(self._read_instructions())

    def _read_instructions(self) -> Iterator[Instruction]:
        kernels: dict[object, KernelPlanner] = {}
        for op in self._function.body.block.ops:
            operands = [value if is_tensor(value) else self._shapes.size(value) for value in op.operands]
            if isinstance(op, launch.RunOp):
                if (alike := tuple(op.properties.values())) not in kernels:
                    kernels[alike] = KernelPlanner(op, self._library)
                lines = sorted({origin.place.line for origin in origins(op) if origin.place})
                yield Instruction(op, operands, location(op), kernel=kernels[alike], lines=lines)
            elif isinstance(op, func.ReturnOp):
                yield Instruction(op, operands, location(op))
            elif op.results and is_tensor(result := op.results[0]):
                yield Instruction(op, operands, location(op), result, self._shapes[result])

    def main_plan(self, device: DeviceInfo, size: int = _LARGE) -> Plan:
        """Returns the plan for large, aligned, contiguous arguments, whose kernels are compiled ahead of any call."""
        evaluate = Evaluator(choose_sizes(self._function, self._shapes, {}, size))
        for need in self._shapes.requirements:
            if not need.holds(evaluate):
                raise OpfuseError(f"found no sizes that suit {need.subject}, to pick kernels for", need.place)
        arguments: list[Layout | int] = []
        for argument in self._function.args[: len(self._function.args) - len(self._constants)]:
            shape = tuple(map(evaluate, self._shapes[argument]))
            index = evaluate(self._shapes.size(argument)) if is_index(argument) else None
            arguments.append(Layout(shape, contiguous_strides(shape)) if index is None else index)
        return self.plan(arguments, device)

    def plan(
        self, arguments: Sequence[Layout | int], device: DeviceInfo, tuning: Mapping[str, str] | None = None
    ) -> Plan:
        planning = self.start(arguments, device, tuning)
        for each in self.instructions:
            planning.add(each)
        return planning.finish()

    def start(
        self,
        arguments: Sequence[Layout | int],
        device: DeviceInfo,
        tuning: Mapping[str, str] | None,
        views: dict[SSAValue, View] | None = None,
        only: Iterable[int] | None = None,
    ) -> "Planning":
        """Returns a plan that has the arguments alone. If `views` can supply some of theirs, `only` lists the rest."""
        device = replace(device, has_static_sizes=not any(self.is_resizable))
        plan, given = Plan(device, self._library.copy, tuning), [*arguments, *self._constants]
        assert len(given) == len(self.parameters)
        plan.buffers, plan.unwritten = [None] * len(given), set(range(len(given)))
        views = {} if views is None else views
        for number in range(len(given)) if only is None else only:
            if not isinstance(layout := given[number], int):
                argument, of, _ = self.parameters[number]
                where = (layout.strides, layout.offset, layout.misalignment, number >= len(arguments))
                views[argument] = View(number, of, layout.shape, *where)
        sized = ((symbol, given[number]) for number, symbol in self._symbols)
        sizes = {symbol: each if isinstance(each, int) else each.shape[symbol.axis or 0] for symbol, each in sized}
        return Planning(self, plan, views, cache(Evaluator(sizes)))


class Planning:
    """A plan in the making."""

    def __init__(
        self, planner: Planner, plan: Plan, views: dict[SSAValue, View], evaluate: Callable[[Dim], int]
    ) -> None:
        self._planner, self.plan, self.views, self._evaluate = planner, plan, views, evaluate
        self.producer: Planned | None = None  # the latest kernel, if the next may absorb it

    def add(self, each: Instruction) -> None:
        plan, views, evaluate = self.plan, self.views, self._evaluate
        operands = [evaluate(held) if isinstance(held, Size) else views[held] for held in each.operands]
        try:
            if each.result is not None:
                views[each.result] = self._plan_result(each, operands, tuple(map(evaluate, each.shape)))
                return
            plan.steps.append(Step("copy", each.place, lines=each.lines))
            if each.kernel is None:
                self._plan_results(operands)
            else:
                self.producer = each.kernel.add_to(plan, operands, self.producer)
        except OpfuseError as error:
            raise type(error)(error.message, each.place) from None

    def finish(self) -> Plan:
        self.plan.steps = [step for step in self.plan.steps if step.launches]
        return self.plan

    def _plan_result(self, each: Instruction, operands: list[View | int], shape: tuple[int, ...]) -> View:
        """Returns the view for a tensor. It reuses the previous plan's if the operands are the same."""
        plan, in_place = self.plan, self._planner.in_place
        spent = self.views[in_place[each.result]] if each.result in in_place else None
        if spent is not None and spent.is_contiguous and spent.shape == shape and not spent.misalignment:
            return spent
        given = (operands, shape, buffers := len(plan.buffers))
        if (latest := each.latest) is not None and latest[0] == given:
            plan.buffers += latest[2]
            return latest[1]
        plan.steps.append(Step("copy", each.place))
        preparations = len(plan.preparations)
        if (len(operands) > 1 or isinstance(each.op, launch.CopyOp)) and isinstance(operands[0], View):
            operands = [_per_call(operands[0]), *operands[1:]]  # a call chooses the view's sizes, or writes the copy
        view = _plan_tensor(plan, each.op, operands, shape)
        if not plan.steps[-1].launches and len(plan.preparations) == preparations:
            each.latest = given, view, plan.buffers[buffers:]
        return view

    def _plan_results(self, results: Sequence[View | int]) -> None:
        """Gives each result contiguous memory of its own, and leaves each donated argument updated."""
        plan, donations, parameters = self.plan, self._planner.donations, self._planner.parameters
        donated = {position: self.views[parameters[number][0]] for position, number in donations.items()}
        updates, taken = [], set[int]()
        for position, view in enumerate(results):
            if isinstance(view, int):
                plan.results.append(view)
                continue
            view = _per_call(view)
            if position in donated:
                target = donated[position]
                if view != target and view.reshaped(target.shape) != target:
                    is_overwritten = view.buffer in donations.values()
                    source = plan.contiguous_copy(view) if is_overwritten else view
                    updates.append((plan.reshape(source, target.shape), target))
                if view.shape == target.shape:
                    plan.results.append(target)
                    continue
            buffer = plan.buffers[view.buffer]
            is_whole = buffer is not None and buffer.is_per_call and buffer.count == view.count
            own = view if is_whole and view.is_contiguous and view.buffer not in taken else plan.contiguous_copy(view)
            plan.results.append(own)
            taken.add(own.buffer)
        for source, target in updates:  # last, since the other results may have read the old contents
            plan.copy(source, target)


def _per_call(view: View) -> View:
    """Returns the view such that a copy of it is made at every call."""
    return replace(view, is_constant=False) if view.is_constant else view


def wanted_order(buffer: SSAValue) -> Sequence[int]:
    """Returns the order of the buffer's axes in memory: its reader's choice, if its writers can follow any."""
    users = [use.operation for use in buffer.uses]
    if not any(isinstance(user, opf.TransposeOp) for user in users):
        return range(rank(buffer))
    writers = [user for user in users if isinstance(user, launch.RunOp) and buffer in user.written()]
    readers = [user for user in users if user not in writers and not isinstance(user, tensor.DimOp)]
    if len(readers) == 1 and isinstance(reader := readers[0], opf.TransposeOp):
        order = reader.permutation()
        if order[-1:] == [len(order) - 1] and all(writer.spec.data.WRITES_ANY_ORDER for writer in writers):
            return order
    # New keys and values go to attention, which takes any order, and are returned with the heads before the tokens.
    transposes = [each for each in readers if isinstance(each, opf.TransposeOp)]
    returned = [each for each in transposes if any(isinstance(x.operation, func.ReturnOp) for x in each.result.uses)]
    if len(returned) == 1 and (order := returned[0].permutation())[-1:] == [len(order) - 1]:
        kernels = {use.operation for use in donation.readers(buffer) if isinstance(use.operation, launch.RunOp)}
        are_attentions = all(isinstance(each.spec.data, AttentionSpec) for each in kernels.difference(writers))
        if are_attentions and all(x.spec.data.reorders_cheaply(list(x.operands).index(buffer)) for x in writers):
            return order
    return range(rank(buffer))


def _plan_tensor(plan: Plan, op: Operation, operands: Sequence[View | int], shape: tuple[int, ...]) -> View:
    of = element(op.results[0])
    if isinstance(op, launch.AllocOp):
        order = wanted_order(op.result)
        return plan.allocate([shape[axis] for axis in order], of).permuted(sorted(order, key=order.__getitem__))
    if isinstance(op, arith.ConstantOp):
        bits = constant_bits(op.result)
        if bits.size and (bits == bits.flat[0]).all():
            return plan.allocate([], of, bits.reshape(-1)[:1]).broadcast(shape)
        return plan.allocate(shape, of, bits)
    if not isinstance(op, launch.CopyOp | opf.ViewOp):
        raise error_at(op, "has no place at the launch level")
    x, *sizes = operands
    assert isinstance(x, View)
    if isinstance(op, launch.CopyOp):
        return plan.contiguous_copy(x)
    if isinstance(op, opf.TransposeOp):
        return x.permuted(op.permutation())
    if isinstance(op, opf.SliceOp):
        return x.sliced(op.axis_of(op.x), op.as_slice([size for size in sizes if isinstance(size, int)]))
    return x.broadcast(shape) if isinstance(op, opf.BroadcastOp) else plan.reshape(x, shape)
