"""Writes the options and the regions of a kernel.attention, or of a kernel.block_mask, as a C++ `Spec`."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from opfuse.backends.base.region_writer import is_rounding
from opfuse.backends.cuda.codegen import BodyWriter, flags, instance, struct
from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.affine import affine_forms
from opfuse.dialects.kernel.attention import KEY, MAX_DOMAIN, QUERY
from opfuse.dialects.kernel.loads import load_ops, loads_of
from opfuse.dialects.kernel.ranges import integer_ranges
from opfuse.dialects.values import element, is_tensor, rank
from opfuse.support.elements import F32, I64

_ABSENT = {
    "score": "template <class Point, class Real> static DEV Real score(Point&, Real score) { return score; }",
    "mask": "template <class Point> static DEV bool mask(Point&) { return true; }",
    "bounds": "template <class... Any> static DEV u32 bounds(Any&&...) { return MAY_SEE | MAY_HIDE; }",
}


def _conversions(region: kernel.FusedRegion) -> list[Operation]:
    """Returns the ops that turn an i64 into an f32."""
    casts = (op for op in region.block.ops if isinstance(op, opf.CastOp | kernel.ConvertOp))
    return [op for op in casts if (element(op.x), element(op.result)) == (I64, F32)]


class _ScoreWriter(BodyWriter):
    """Writes a region that runs for every score, where each instruction counts.

    With `is_half`, the result has 16 bits, so division may be inexact.
    """

    def __init__(self, region: kernel.FusedRegion, inputs: Sequence[SSAValue], is_half: bool) -> None:
        super().__init__(region, inputs, range(len(region.yielded)), region.given)
        self._ranges = integer_ranges(region, MAX_DOMAIN)
        self._loads, self._is_half = dict(zip(load_ops(region), loads_of(region, 4), strict=True)), is_half
        self._forms, self._conversions = affine_forms(region, 4), _conversions(region)

    def function(self) -> list[str]:
        name, results = self.region.definition.name, [self.names[value] for value in self.region.yielded]
        result = "{} * MAY_SEE | {} * MAY_HIDE".format(*results) if name == "bounds" else results[0]
        returned = "u32" if name == "bounds" else element(self.region.yielded[0]).compute
        lines = [*self.statements(self.region.yielded), f"return {result};"]
        return self._function(f"{returned} {name}", self.given, lines)

    def query_values(self) -> list[str]:
        """Returns a function that visits the values through which alone the mask depends on the query."""
        axes = {value: form.steps.keys() for value, form in self._forms.items()}
        ops = (value.owner for value in self.values if KEY in axes[value] and isinstance(value.owner, Operation))
        read = dict.fromkeys([*(operand for op in ops for operand in op.operands), *self.region.yielded])
        values = [value for value in read if QUERY in axes[value] and KEY not in axes[value]]
        lines = [*self.statements(values), *(f"visit({self.names[value]});" for value in values)]
        if any(axes[argument] >= {QUERY, KEY} for argument in self.region.arguments):
            lines = [f"visit({self._coordinate(QUERY)});"]
        head = "template <class Point, class Visit> static DEV void query_values(Point& at, Visit visit) {"
        return [head, *(f"  {line}" for line in lines), "}"]

    def _coordinate(self, axis: int) -> str:
        return f"coordinate<{axis}>(at)"

    def expression(self, op: Operation) -> str:
        (result,), operands = op.results, [self.names[operand] for operand in op.operands]
        if isinstance(op, kernel.LoadOp):
            subscripts = self._loads[op].subscripts
            moving = [axis for axis, subscript in enumerate(subscripts) if KEY in subscript.axes]
            if len(moving) == 1 and subscripts[moving[0]].follows == KEY:
                numbers = self.inputs.index(op.tensor), list(self._loads).index(op), moving[0]
                return f"{instance('load_run', *numbers)}({self._listed('at', op.coordinates)})"
        if op in self._conversions and (step := self._forms[op.operands[0]].steps.get(KEY)) in (1, -1):
            return f"{instance('convert_run', self._conversions.index(op), step)}(at, {operands[0]})"
        is_decided_on = any(is_rounding(use.operation) for use in result.uses)
        if op.name == "opf.div" and element(result) is F32 and self._is_half and not is_decided_on:
            return f"approx::div({', '.join(operands)})"
        return super().expression(op)


def _regions(op: kernel.KernelOp, is_half: bool = False) -> list[str]:
    """Returns the members that regions.cuh needs. The regions' inputs are numbered together, in operand order."""
    regions = {region.definition.name: region for region in op.fused_regions()}
    inputs = [argument for region in regions.values() for argument in region.arguments]
    numbers = {
        "RANK": max([4, *(rank(each) for each in inputs if is_tensor(each))]),
        "SCORE_INPUTS": len(regions["score"].arguments) if "score" in regions else 0,
        "RUNS": max([0, *(len(find(region)) for region in regions.values() for find in (load_ops, _conversions))]),
    }
    members = [f"using Inputs = {instance('Types', *map(element, inputs))};"]
    members += [f"static constexpr int {name} = {number};" for name, number in numbers.items()]
    for name, absent in _ABSENT.items():
        members += _ScoreWriter(regions[name], inputs, is_half).function() if name in regions else [absent]
    return members


def attention_source(op: kernel.AttentionOp) -> str:
    extras = op.extras()
    options = flags(
        CAUSAL=op.option("causal"),
        TOP_LEFT=op.option("causal") == "top_left",
        TREE="parents" in extras,
        WINDOWED=op.option("window"),
        ROPE=op.option("rope_theta"),
        SOFTCAP=op.option("softcap"),
        FAST_SOFTCAP=1e-3 <= op.option("softcap", 0) <= 1e3 and abs(op.option("scale", 1)) < 1e20,
        FILL=op.fill is not None,
        SINKS="sinks" in extras,
        SCORE=op.region_named("score"),
        MASK=op.region_named("mask"),
        SKIPS=op.skips_blocks(),
        BLOCK_MASK="block_mask" in extras,
    )
    members = [
        f"using T = {element(op.q)};",
        f"using Sink = {element(extras.get('sinks', op.q))};",
        f"static constexpr KeyLayout LAYOUT = {op.key_layout().upper()};",
        *options,
        *_regions(op, is_half=element(op.q).bits == 16),
    ]
    return struct("Spec", op, members)


def block_mask_source(op: kernel.BlockMaskOp) -> str:
    return struct("Spec", op, [*_regions(op), *_ScoreWriter(op.mask, op.mask.arguments, False).query_values()])
