"""Makes the plan for one call of a launch-level function."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import arith, func, tensor
from xdsl.ir import Operation, SSAValue
from xdsl.traits import SymbolTable

from opfuse.cuda import maps
from opfuse.cuda.attention import plan_attention
from opfuse.cuda.gemm import plan_gemm
from opfuse.cuda.in_place import buffers_in_place
from opfuse.cuda.plan import Kernel, Machine, Plan, Step
from opfuse.cuda.ranking import plan_sample, plan_sort
from opfuse.cuda.reduce import plan_reduce
from opfuse.cuda.scan import plan_scan
from opfuse.cuda.views import Layout, View, contiguous_strides
from opfuse.dialects import launch, opf
from opfuse.dialects.locations import error_at, location, origins
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Evaluator, Symbol
from opfuse.dialects.values import constant_array, element, is_index, is_tensor, rank, splat
from opfuse.reference.inputs import choose_sizes
from opfuse.support.errors import OpfuseError

_FAMILIES: dict[str, Callable[[Plan, Kernel], None]] = {
    "gemm": plan_gemm,
    "attention": plan_attention,
    "scan": plan_scan,
    "map": maps.plan_map,
    "reduce": plan_reduce,
    "sort": plan_sort,
    "sample": plan_sample,
}
_LARGE = 4096  # every `?` of the main variants


class Planner:
    def __init__(self, function: func.FuncOp, donations: Mapping[int, int] | None = None) -> None:
        """`donations` says, for each result that a donated argument must end up holding, which argument."""
        self._function = function
        self._shapes = Shapes.of_function(function)
        self._donations = donations or {}
        self._in_place = buffers_in_place(function, self._donations)

    def main_plan(self, machine: Machine) -> Plan:
        """The plan for large, aligned, contiguous arguments."""
        evaluate = Evaluator(choose_sizes(self._function, self._shapes, {}, _LARGE))
        for need in self._shapes.requirements:
            if not need.holds(evaluate):
                raise OpfuseError(f"found no sizes that suit {need.subject}, to pick kernels for", need.place)
        arguments: list[Layout | int] = []
        for argument in self._function.args:
            shape = tuple(map(evaluate, self._shapes[argument]))
            index = evaluate(self._shapes.size(argument)) if is_index(argument) else None
            arguments.append(Layout(shape, contiguous_strides(shape)) if index is None else index)
        return self.plan(arguments, machine)

    def plan(
        self, arguments: Sequence[Layout | int], machine: Machine, tuning: Mapping[str, str] | None = None
    ) -> Plan:
        plan = Plan(machine, tuning)
        views: dict[SSAValue, View] = {}
        sizes: dict[Symbol, int] = {}
        for argument, given in zip(self._function.args, arguments, strict=True):
            plan.buffers.append(None)
            if isinstance(given, int):
                sizes[Symbol(argument)] = given
            else:
                views[argument] = View(
                    argument.index, element(argument), given.shape, given.strides, 0, given.misalignment
                )
                sizes |= {Symbol(argument, axis): size for axis, size in enumerate(given.shape)}
        evaluate = Evaluator(sizes)

        for op in self._function.body.block.ops:
            operands = [
                views[value] if is_tensor(value) else evaluate(self._shapes.size(value)) for value in op.operands
            ]
            plan.steps.append(Step("copy", location(op)))
            if isinstance(op, launch.RunOp):
                _plan_run(plan, op, operands)
            elif isinstance(op, func.ReturnOp):
                self._plan_results(plan, operands, [views.get(argument) for argument in self._function.args])
            elif op.results and is_tensor(result := op.results[0]):
                shape, spent = tuple(map(evaluate, self._shapes[result])), views.get(self._in_place.get(result, result))
                fits = spent is not None and spent.is_contiguous and spent.shape == shape and not spent.misalignment
                views[result] = spent if spent and fits else _plan_tensor(plan, op, operands, shape)
        plan.steps = [step for step in plan.steps if step.launches]
        return plan

    def _plan_results(self, plan: Plan, results: Sequence[View | int], arguments: Sequence[View | None]) -> None:
        """Gives each result contiguous memory of its own, and leaves each donated argument updated."""
        donated = {position: held for position, number in self._donations.items() if (held := arguments[number])}
        updates = []
        for position, view in enumerate(results):
            if isinstance(view, int):
                plan.results.append(view)
                continue
            if position in donated:
                target = donated[position]
                if view.reshaped(target.shape) != target:
                    is_overwritten = view.buffer in self._donations.values()
                    source = maps.contiguous_copy(plan, view) if is_overwritten else view
                    updates.append((maps.reshape(plan, source, target.shape), target))
                if view.shape == target.shape:
                    plan.results.append(target)
                    continue
            buffer = plan.buffers[view.buffer]
            is_whole = buffer is not None and buffer.contents is None and buffer.count == view.count
            is_taken = any(isinstance(other, View) and other.buffer == view.buffer for other in plan.results)
            plan.results.append(
                view if is_whole and view.is_contiguous and not is_taken else maps.contiguous_copy(plan, view)
            )
        for source, target in updates:  # last, since the other results may have read the old contents
            maps.copy(plan, source, target)


def _plan_run(plan: Plan, op: launch.RunOp, operands: Sequence[View | int]) -> None:
    source = SymbolTable.lookup_symbol(op, op.kernel)
    assert isinstance(source, launch.SourceOp)
    outputs = [view for view in operands[len(op.read()) :] if isinstance(view, View)]
    kernel = Kernel(source.sym_name.data, source.text, op.option("settings"), operands[: len(op.read())], outputs)
    step = plan.steps[-1]
    step.name, step.bytes = kernel.name, sum(view.distinct_bytes for view in (*kernel.tensors(), *outputs))
    step.lines = sorted({origin.place.line for origin in origins(op) if origin.place})
    if any(view.count for view in outputs):
        try:
            _FAMILIES[op.option("family")](plan, kernel)
        except OpfuseError as error:
            raise OpfuseError(error.message, step.place) from None


def _wanted_order(buffer: SSAValue) -> Sequence[int]:
    """The order of its axes in memory. Attention writes whole rows anywhere, so its reader may choose."""
    users = [use.operation for use in buffer.uses]
    writers = [user for user in users if isinstance(user, launch.RunOp) and buffer in user.written()]
    readers = [user for user in users if user not in writers and not isinstance(user, tensor.DimOp)]
    if len(readers) == 1 and isinstance(reader := readers[0], opf.TransposeOp):
        order = reader.permutation()
        if order[-1:] == [len(order) - 1] and all(writer.option("family") == "attention" for writer in writers):
            return order
    return range(rank(buffer))


def _plan_tensor(plan: Plan, op: Operation, operands: Sequence[View | int], shape: tuple[int, ...]) -> View:
    of = element(op.results[0])
    if isinstance(op, launch.AllocOp):
        order = _wanted_order(op.result)
        return plan.allocate([shape[axis] for axis in order], of).permuted(sorted(order, key=order.__getitem__))
    if isinstance(op, arith.ConstantOp):
        contents = constant_array(op.result)
        assert contents is not None
        if splat(op.result) is not None:
            return plan.allocate([], of, contents.reshape(-1)[:1]).broadcast(shape)
        return plan.allocate(shape, of, contents)
    if not isinstance(op, launch.CopyOp | opf.ViewOp):
        raise error_at(op, "has no place at the launch level")
    x, *sizes = operands
    assert isinstance(x, View)
    if isinstance(op, launch.CopyOp):
        return maps.contiguous_copy(plan, x)
    if isinstance(op, opf.TransposeOp):
        return x.permuted(op.permutation())
    if isinstance(op, opf.SliceOp):
        return x.sliced(op.axis_of(op.x), op.as_slice([size for size in sizes if isinstance(size, int)]))
    return x.broadcast(shape) if isinstance(op, opf.BroadcastOp) else maps.reshape(plan, x, shape)
