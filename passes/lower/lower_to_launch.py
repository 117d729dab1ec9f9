"""Lowers kernel ops to the `launch` dialect: sources, buffers, size checks and launches. Every back end uses it."""

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.base.places import without_places
from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.donation import is_donated, readers
from opfuse.dialects.kernel.rounding import rounded_values
from opfuse.dialects.locations import error_at, file_location, location_of, named_location, origins
from opfuse.dialects.plugin import PluginOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Materializer
from opfuse.dialects.values import is_tensor, static_shape
from opfuse.passes.common.base import expect_imported
from opfuse.passes.general.cleanup import Dce, merge_equal_ops
from opfuse.passes.quantised.expand_factors import ExpandFactors
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.version import VERSION
from opfuse.text.foreign import expect_runnable
from opfuse.text.module import functions


def expect_target(target: str, targets: Sequence[str]) -> None:
    if target not in targets:
        raise OpfuseError(f"expected the target {' or '.join(targets)}, got '{target}'{did_you_mean(target, targets)}")


def lower_to_launch(module: ModuleOp, library: KernelLibrary, target: str) -> None:
    """Lowers the module with that back end's kernels, unless it is lowered already."""
    if launch.VERSION_STAMP in module.attributes:
        return
    expect_imported(module)
    if not any(family.decodes_factors for family in library.families):
        ExpandFactors().apply(Context(), module)
    lowerings = [_Lowering(function, library) for function in functions(module)]  # may refuse, before any change
    sources = _Sources(module)
    for lowering in lowerings:
        lowering.run(sources)
    module.attributes[launch.VERSION_STAMP] = StringAttr(VERSION)
    module.attributes[launch.TARGET_STAMP] = StringAttr(target)


def needs_kernel(op: Operation) -> bool:
    is_compute = op.dialect_name() == "opf" and not isinstance(op, opf.ViewOp)
    return is_compute or isinstance(op, func.CallOp | opf.ElementwiseOp | PluginOp)


def _spell_out_rounding(function: func.FuncOp) -> None:
    """Casts each value in a region that a decision depends on to its own type."""
    for value in rounded_values(function.body.block):
        if is_tensor(value):  # it is stored, which rounds it
            continue
        uses, owner = list(value.uses), value.owner
        rounding = opf.CastOp.of([value], [value.type])
        if isinstance(owner, Operation):
            Rewriter.insert_op(rounding, InsertPoint.after(owner))
        else:
            Rewriter.insert_op(rounding, InsertPoint.at_start(owner))
            owner = owner.parent_op() or function
        rounding.location = named_location(owner)
        for use in uses:
            use.operation.operands[use.index] = rounding.result


class _Sources:
    """The module's launch.source ops. Equal kernels share one."""

    def __init__(self, module: ModuleOp) -> None:
        self._first_op = module.body.block.first_op
        self._taken = {op.sym_name.data for op in module.ops if isinstance(op, func.FuncOp)}
        self._names: dict[tuple[str, str], str] = {}

    def name_for(self, stem: str, text: str, origin: Operation) -> str:
        key = (stem, without_places(text))
        if key not in self._names:
            name, number = stem, 1
            while name in self._taken:
                name, number = f"{stem}_{number}", number + 1
            self._taken.add(name)
            self._names[key] = name
            source = launch.SourceOp.of(name, text)
            source.location = origin.location
            assert self._first_op is not None
            Rewriter.insert_op(source, InsertPoint.before(self._first_op))
        return self._names[key]


class _Lowering:
    """Lowers one function."""

    def __init__(self, function: func.FuncOp, library: KernelLibrary) -> None:
        self._function = function
        self._ops = list(function.body.block.ops)
        for op in filter(needs_kernel, self._ops):
            raise error_at(op, f"is not in a kernel: run to-kernels first, or use to-{library.name.lower()}")
        expect_runnable(function)
        library.check_elements(function)
        self._shapes = Shapes.of_function(function)
        self._specs = {op: op.spec(self._shapes) for op in self._ops if isinstance(op, kernel.KernelOp)}
        self._families = {op: library.family_of(spec, op) for op, spec in self._specs.items()}
        self._index = Materializer(lambda op: Rewriter.insert_op(op, InsertPoint.before(self._ops[0])))
        self._in_place = {
            result
            for op in self._ops
            if isinstance(op, kernel.RegionKernel)
            for result in op.results
            if (target := op.body.scatter_target(result.index)) is not None and _may_overwrite(target, op)
        }
        self._in_place |= {op.result for op in self._ops if isinstance(op, kernel.ScatterReduceOp) and _spends_x(op)}

    def run(self, sources: _Sources) -> None:
        """Rewrites the function. Sizes and their checks go first, since they depend on the arguments alone."""
        _spell_out_rounding(self._function)
        anchor = self._ops[0]
        for need in self._shapes.requirements:
            check = launch.RequireOp.of(
                [self._index(need.left), self._index(need.right)], [], relation=need.relation, subject=need.subject
            )
            if need.place:
                check.location = file_location(need.place)
            Rewriter.insert_op(check, InsertPoint.before(anchor))
        lowered = [(op, self._lower(op, sources)) for op in self._specs]
        replaced = {old: new for op, buffers in lowered for old, new in zip(op.results, buffers, strict=True)}
        for old, new in reversed(replaced.items()):  # an in-place result may stand for an earlier result
            old.replace_all_uses_with(new)
        for op in self._specs:
            Rewriter.erase_op(op)
        # A reshape may be a copy, so one after an update in place differs from the same one before it.
        merge_equal_ops(self._function.body.block, except_for=(opf.ReshapeOp,))
        Dce().run(self._function)

    def _insert(self, new: Operation, before: Operation) -> Operation:
        new.location = before.location
        Rewriter.insert_op(new, InsertPoint.before(before))
        return new

    def _buffer_for(self, op: Operation, result: SSAValue, position: int) -> SSAValue:
        if isinstance(op, kernel.ScatterReduceOp) and result in self._in_place:
            return op.x
        target = op.body.scatter_target(position) if isinstance(op, kernel.RegionKernel) else None
        if target is not None and result in self._in_place and target.type == result.type:
            return target
        if target is not None and isinstance(view := target.owner, opf.ReshapeOp) and target.type == result.type:
            copy = self._insert(launch.CopyOp.of([view.x], [view.x.type]), op)  # first, since a reshape may copy too
            return self._insert(view.clone({view.x: copy.results[0]}), op).results[0]
        if target is not None:
            made: Operation = launch.CopyOp.of([target], [result.type])
        else:
            unknown = [
                size for size, static in zip(self._shapes[result], static_shape(result), strict=True) if static is None
            ]
            made = launch.AllocOp.of([self._index(size) for size in unknown], [result.type])
        made.results[0].name_hint = result.name_hint
        return self._insert(made, op).results[0]

    def _lower(self, op: kernel.KernelOp, sources: _Sources) -> list[SSAValue]:
        inputs = [each if isinstance(each, SSAValue) else self._index(each) for each in op.launch_inputs(self._shapes)]
        buffers = [self._buffer_for(op, result, result.index) for result in op.results]
        if isinstance(op, kernel.MapOp):
            _forget_reshaped_targets(op, inputs, buffers)
        name = SymbolRefAttr(sources.name_for(op.kernel_name(), self._families[op].source(op), op))
        spec = launch.SpecAttr(self._specs[op])
        run = launch.RunOp.of([*inputs, *buffers], [], kernel=name, spec=spec, outputs=len(buffers))
        self._insert(run, op).location = location_of([*op.absorbed(), *origins(op)])
        return buffers


def _forget_reshaped_targets(op: kernel.MapOp, inputs: list[SSAValue], buffers: Sequence[SSAValue]) -> None:
    """Passes a scatter its own result in place of a reshaped target, which it never reads, and which may be a copy."""
    for held in filter(is_tensor, op.body.arguments):
        only = held.get_user_of_unique_use()
        if isinstance(only, kernel.ScatterOp) and isinstance(inputs[held.index].owner, opf.ReshapeOp):
            inputs[held.index] = buffers[list(op.body.yielded).index(only.result)]


def _spends_x(op: kernel.ScatterReduceOp) -> bool:
    """Returns whether x is a kernel's result that nothing else reads, and so needs no copy."""
    is_ours = isinstance(op.x.owner, kernel.MapOp | kernel.ReduceOp | kernel.ScatterReduceOp)
    is_scattered = isinstance(op.x.owner, kernel.MapOp) and any(map(is_tensor, op.x.owner.body.yielded))
    return is_ours and not is_scattered and op.x.has_one_use() and op.x.type == op.result.type


def _may_overwrite(target: SSAValue, writer: kernel.RegionKernel) -> bool:
    """Returns whether a scatter may update its target in place.

    The target must be a donated argument or another kernel's result, and everything that reads it must have finished.
    That rules out the writer's own gathers, since its threads run in any order.
    """
    stored = target
    while isinstance(stored.owner, opf.ReshapeOp):
        stored = stored.owner.x
    late = [use for use in readers(stored) if not use.operation.is_before_in_block(writer)]
    held = next(argument for value, argument in writer.body.inputs() if value is target and is_tensor(argument))
    is_ours = is_donated(stored) or isinstance(stored.owner, kernel.KernelOp)
    return is_ours and len(late) == len(list(held.uses)) == 1
