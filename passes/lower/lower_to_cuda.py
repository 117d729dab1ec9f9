"""The lower-to-cuda pass."""

import re
from dataclasses import dataclass, field
from typing import Any

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from opfuse.backends.base.plan import TARGETS
from opfuse.backends.cuda import codegen
from opfuse.backends.cuda.assemble import without_places
from opfuse.backends.cuda.kernels.attention.source import attention_source
from opfuse.backends.cuda.kernels.gemm import source as gemm
from opfuse.backends.cuda.kernels.ranking.source import sample_source, sort_source
from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.donation import is_donated, readers, versions
from opfuse.dialects.kernel.rounding import rounded_values
from opfuse.dialects.locations import error_at, file_location, location_of, named_location, origins
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Materializer
from opfuse.dialects.values import element, is_tensor, static_shape
from opfuse.passes.common.base import expect_imported
from opfuse.passes.general.cleanup import Cse, Dce
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.version import VERSION
from opfuse.text.module import functions


@dataclass(frozen=True)
class LowerToCuda(ModulePass):
    """Turns kernel ops into CUDA source, buffers and launches."""

    name = "lower-to-cuda"

    target: str = field(default="sm_90a", metadata={"help": "sm_90a or sm_80"})

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise OpfuseError(
                f"expected the target {' or '.join(TARGETS)}, got '{self.target}'{did_you_mean(self.target, TARGETS)}"
            )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if launch.VERSION_STAMP in op.attributes:
            return
        expect_imported(op)
        for function in functions(op):  # before any change, so that a refusal leaves the module as it was
            for inner in function.body.block.ops:
                if needs_kernel(inner):
                    raise error_at(inner, "is not in a kernel: run to-kernels first, or use to-cuda")
        sources = _Sources(op)
        for function in functions(op):
            _spell_out_rounding(function)
            _Lowering(function, sources).run()
        op.attributes[launch.VERSION_STAMP] = StringAttr(VERSION)
        op.attributes[launch.TARGET_STAMP] = StringAttr(self.target)


def needs_kernel(op: Operation) -> bool:
    is_compute = op.dialect_name() == "opf" and not isinstance(op, opf.ViewOp)
    return is_compute or isinstance(op, func.CallOp | opf.ElementwiseOp)


def _spell_out_rounding(function: func.FuncOp) -> None:
    """Casts each value in a region that a decision depends on to its own type."""
    for value in rounded_values(function.body.block):
        if is_tensor(value):  # it is stored, which rounds it
            continue
        uses, owner = list(value.uses), value.owner
        rounding = opf.CastOp.of([value], [value.type])
        is_result = isinstance(owner, Operation)
        Rewriter.insert_op(rounding, InsertPoint.after(owner) if is_result else InsertPoint.at_start(owner))
        rounding.location = named_location(owner if is_result else owner.parent_op())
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


def _describe(op: kernel.RegionKernel) -> str:
    """A name for profilers, such as gemm_add_gelu: the kernel, then the first few ops in it."""
    names = [origin.name for origin in kernel.absorbed(op) if origin.name not in ("matmul", "gemm")]
    return re.sub(r"[^A-Za-z0-9]", "_", "_".join([op.name.partition(".")[2], *list(dict.fromkeys(names))[:4]]))[:64]


class _Lowering:
    def __init__(self, function: func.FuncOp, sources: _Sources) -> None:
        self._function = function
        self._sources = sources
        self._shapes = Shapes.of_function(function)
        self._ops = list(function.body.block.ops)
        self._index = Materializer(lambda op: Rewriter.insert_op(op, InsertPoint.before(self._ops[0])))
        self._in_place = {
            result
            for op in self._ops
            if isinstance(op, kernel.RegionKernel)
            for result in op.results
            if (target := op.scatter_target(result.index)) is not None and _may_overwrite(target, op)
        }

    def run(self) -> None:
        """Sizes and their checks go first: they depend on the arguments alone."""
        anchor = self._ops[0]
        for need in self._shapes.requirements:
            check = launch.RequireOp.of(
                [self._index(need.left), self._index(need.right)],
                [],
                relation=need.relation,
                subject=need.subject,
            )
            if need.place:
                check.location = file_location(need.place)
            Rewriter.insert_op(check, InsertPoint.before(anchor))
        kernels = [op for op in self._ops if isinstance(op, kernel.KERNEL_OPS)]
        lowered = [(op, self._lower(op)) for op in kernels]
        replaced = {old: new for op, buffers in lowered for old, new in zip(op.results, buffers, strict=True)}
        for old, new in reversed(replaced.items()):  # an in-place result may stand for an earlier result
            old.replace_all_uses_with(new)
        for op in kernels:
            Rewriter.erase_op(op)
        Cse().run(self._function)
        Dce().run(self._function)

    def _insert(self, new: Operation, before: Operation) -> Operation:
        new.location = before.location
        Rewriter.insert_op(new, InsertPoint.before(before))
        return new

    def _buffer_for(self, op: Operation, result: SSAValue, position: int) -> SSAValue:
        target = op.scatter_target(position) if isinstance(op, kernel.RegionKernel) else None
        if target is not None and result in self._in_place and target.type == result.type:
            return target
        if target is not None:
            made: Operation = launch.CopyOp.of([target], [result.type])
        else:
            unknown = [
                size for size, static in zip(self._shapes[result], static_shape(result), strict=True) if static is None
            ]
            made = launch.AllocOp.of([self._index(size) for size in unknown], [result.type])
        made.results[0].name_hint = result.name_hint
        return self._insert(made, op).results[0]

    def _lower(self, op: Operation) -> list[SSAValue]:
        operands, settings = list(op.operands), dict[str, Any](op.properties)
        if isinstance(op, kernel.AttentionOp):
            stem, text = f"attention_{op.key_layout()}", attention_source(op)
        elif isinstance(op, kernel.SortOp):
            stem, text = "sort" if op.k is None else "topk", sort_source(op)
        elif isinstance(op, kernel.SampleOp):
            stem, text = "sample", sample_source(op)
        else:
            assert isinstance(op, kernel.RegionKernel)
            stem, text = (
                _describe(op),
                (gemm.epilogues_source(op) if isinstance(op, kernel.GemmOp) else codegen.body_source(op)),
            )
            if isinstance(op, kernel.GemmOp):
                settings = _gemm_settings(op)
            else:
                assert isinstance(op, kernel.FreeDomainKernel)
                domain = op.domain(self._shapes)
                operands = [*(value for value, _ in op.inputs()), *map(self._index, domain)]
                settings = _region_settings(op, domain)
        buffers = [self._buffer_for(op, result, result.index) for result in op.results]
        run = launch.RunOp.of(
            [*operands, *buffers],
            [],
            kernel=SymbolRefAttr(self._sources.name_for(stem, text, op)),
            family="map" if isinstance(op, kernel.ScanOp) and op.running() is None else op.name.partition(".")[2],
            outputs=len(buffers),
            settings=settings,
        )
        self._insert(run, op).location = location_of([*kernel.absorbed(op), *origins(op)])
        return buffers


def _gemm_settings(op: kernel.GemmOp) -> dict[str, Any]:
    """Each part numbers its operands among all those of the launch, except that `scattered` counts its own."""
    parts = [
        {
            "body": gemm.body_name(op, part),
            "weights": [1 + product.index for product in part.products],
            "inputs": [1 + argument.index for argument in part.inputs],
            "outputs": [len(op.operands) + number for number in part.results],
            "scattered": [len(part.inputs) + own for own in gemm.scattered(op, part)],
            "head": part.head,
            "partner": gemm.partner_distance(op, part),
        }
        for part in op.parts()
    ]
    return {"product": element(op.block.args[0]).name, "parts": parts}


def _region_settings(op: kernel.RegionKernel, domain: tuple[Dim, ...]) -> dict[str, Any]:
    """The operands of a map, a reduce or a scan are its inputs, the domain's sizes, and its outputs."""
    inputs = [number for number, (value, held) in enumerate(op.inputs()) if is_tensor(value) and not is_tensor(held)]
    outputs = [len(op.block.args) + index for index in range(len(op.results)) if op.scatter_target(index) is None]
    settings = {
        "inputs": len(op.block.args),
        "pointwise": inputs + outputs,  # numbered among the inputs and outputs
        "coordinates": any(isinstance(inner, kernel.IndexOp) for inner in op.block.ops),
    }
    if isinstance(op, kernel.ReduceOp):
        settings["axes"] = sorted(normalize_axes(op.option("axes"), len(domain)))
    if isinstance(op, kernel.ScanOp) and (running := op.running()) is not None:
        settings |= {"axis": op.option("axis") % len(domain), "reverse": op.reverse, "sum": element(running.x).name}
    return settings


def _may_overwrite(target: SSAValue, writer: kernel.RegionKernel) -> bool:
    """Whether the target is a version of a donated argument, and all that reads it or an older one has finished.

    That goes for the writer's own gathers too, since its threads run in any order.
    """
    chain = list(versions(target))
    uses = {use for value in chain for use in readers(value)}
    late = [use for use in uses if not use.operation.is_before_in_block(writer)]
    held = next(argument for value, argument in writer.inputs() if value is target and is_tensor(argument))
    return is_donated(chain[-1]) and len(late) == len(list(held.uses)) == 1
