"""Writes the regions of kernel.attention, and plans its dispatches."""

import math
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from opfuse.backends.base.attention import AttentionOperands
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import BodyWriter, function, literal, type_of
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.index_widths import index_type, index_words
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS
from opfuse.backends.webgpu.limits import AdapterInfo
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import AttentionOp, AttentionSpec, FusedRegion
from opfuse.dialects.values import element
from opfuse.reference.layers import theta_frequencies
from opfuse.support.elements import F64

_KEYS = 128  # in a block, and so the threads in a workgroup
_MAX_WINDOW = 1 << 30  # as long as any sequence


class _RegionWriter(BodyWriter):
    """Writes a region as a function of the point `at`. An input is named after its place among the op's operands."""

    def __init__(self, op: AttentionOp, region: FusedRegion) -> None:
        held = dict(zip(region.positions, region.arguments, strict=True))
        inputs = [held.get(position, op.result) for position in range(len(op.operands))]
        super().__init__(region, inputs, [0], dict.fromkeys(region.given, "score"))

    def bits(self, value: SSAValue) -> str:
        if not isinstance(value, BlockArgument):
            return super().bits(value)
        return "x{0}_get(x{0}_at(at[0], at[1], at[2], at[3]))".format(self.inputs.index(value))

    def coordinate(self, axis: int) -> str:
        return f"at[{axis}]"


def _region_body(op: AttentionOp, name: str, otherwise: str) -> list[str]:
    region = op.region_named(name)
    return _RegionWriter(op, region).returning(region.yielded[0]) if region else [f"return {otherwise};"]


def attention_source(op: AttentionOp) -> str:
    real, causal, window = type_of(element(op.q)), op.option("causal"), min(op.option("window", 0), _MAX_WINDOW)
    conditions = ["key <= query"] * bool(causal) + ["query - key < i32(WINDOW)"] * bool(window)
    cap = op.softcap and literal(op.option("softcap"), real)
    capped = f"{cap} * tanh_{real}(div_{real}(score, {cap}))" if cap else "score"
    flags = {"TOP_LEFT": causal == "top_left", "CAUSAL": bool(causal)}
    parts = [
        *(f"const {name} = {str(flag).lower()};" for name, flag in flags.items()),
        f"const WINDOW = {window}u;",
        function(f"capped(score: {real}) -> {real}", [f"return {capped};"]),
        function(f"modified(score: {real}, at: vec4u) -> {real}", _region_body(op, "score", "score"), op),
        function("is_unmasked(at: vec4u) -> bool", _region_body(op, "mask", "true")),
        function("is_in_band(query: i32, key: i32) -> bool", [f"return {' && '.join(conditions) or 'true'};"]),
        function(f"hidden_score() -> {real}", [f"return {literal(op.option('fill', -math.inf), real)};"]),
    ]
    return "\n".join(parts)


@dataclass(frozen=True)
class _Tile:
    """The shape of a workgroup's work. A quad is four values."""

    rows: int
    features: int  # of q and k
    step: int  # the features in one load
    quads: int  # in a row of v
    size: int  # of a value, in bytes

    @property
    def steps(self) -> int:
        return ceil_div(self.features, self.step)

    @property
    def value_lanes(self) -> int:
        return min(power_of_two(self.quads), _KEYS)

    @property
    def slices(self) -> int:
        """The workgroups that share a row of v, and each compute its scores."""
        return ceil_div(self.quads, self.value_lanes)

    @property
    def shared_bytes(self) -> int:
        return self.rows * (self.size * (self.steps * self.step + _KEYS + 8) + 12 + _KEYS // 8) + 8 * _KEYS + 64

    def constants(self) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "ROW_QUADS": self.rows // 4,
            "VALUE_LANES": self.value_lanes,
            "KEY_GROUPS": _KEYS // self.value_lanes,
            "FEATURES": self.features,
            "STEP": self.step,
            "STEP_QUADS": self.step // 4,
            "STEPS": self.steps,
            "QUERY_QUADS": max(self.rows * self.steps * self.step // 4, 1),
        }


def _tile_for(problem: AttentionOperands, adapter: AdapterInfo) -> _Tile:
    """Returns the tile with the most rows that a sequence fills, that fit, and that leave enough workgroups."""
    of, all_rows = problem.q.element, math.prod(problem.q.shape[:3])
    rows = min(max(power_of_two(math.ceil(problem.mean_queries * problem.group)), 4), 64 // of.compute.size)
    quads = max(ceil_div(problem.v.shape[3], 4), 1)
    tile = _Tile(rows, problem.q.shape[3], 8 if of.size == 2 else 4, quads, of.compute.size)
    while tile.rows > 4 and (all_rows < tile.rows * FULL_GRID or tile.shared_bytes > adapter.shared_bytes):
        tile = replace(tile, rows=tile.rows // 2)
    return tile


def _inputs(plan: Plan, problem: AttentionOperands, tile: _Tile) -> dict[str, Operand]:
    operands = {"q": Operand(problem.q, tile.step), "k": Operand(problem.k, tile.step), "v": Operand(problem.v, 4)}
    operands |= {name: Operand(view) for name, view in problem.extras.items() if name != "sinks"}
    operands |= {f"x{number}": Operand(x) for number, x in problem.region_inputs.items() if isinstance(x, View)}
    if problem.spec.rope_theta and tile.features:
        each = theta_frequencies(problem.spec.rope_theta, tile.features)
        operands["frequencies"] = Operand(plan.allocate([tile.features], F64, np.concatenate([-each, each])))
    return operands


def plan_attention(plan: Plan, kernel: Kernel[AttentionSpec]) -> None:
    """Plans a grid from bounds that the host knows. If it is small, keys are split, and a second dispatch merges."""
    problem, adapter, layout = AttentionOperands.of(kernel), adapter_of(plan), kernel.spec.layout
    plan.steps[-1].flops = problem.flops()
    tile, (batches, tokens, heads, _), real = _tile_for(problem, adapter), problem.q.shape, problem.q.element.compute
    per_batch, shares = ceil_div(tokens * problem.group, tile.rows), problem.k.shape[2] * tile.slices
    tiles = batches * per_batch if layout == "dense" else tokens * problem.group // tile.rows + problem.sequences + 2
    splits = max(min(4 * FULL_GRID // (batches * per_batch * shares), ceil_div(problem.max_keys, 2 * _KEYS)), 1)
    is_tree = "parents" in problem.extras
    walks = 2 * tokens * ceil_div(tokens, _KEYS) if is_tree else 0
    blocks = ceil_div(problem.max_keys, splits * _KEYS)
    adapter.check_turns(blocks * (tile.steps + tile.value_lanes + 34) + walks + 4096)

    inputs = _inputs(plan, problem, tile)
    results = {"out": Operand(problem.out, 4, True)} | ({"lse": Operand(problem.lse, 1, True)} if problem.lse else {})
    results |= {"sinks": Operand(problem.extras["sinks"])} if kernel.spec.sinks else {}
    partials = plan.allocate([splits, batches, tokens, heads, 4 + 4 * tile.quads], real) if splits > 1 else None
    kind = {"DENSE": layout == "dense", "PAGED": layout == "paged", "TREE": is_tree, "ROPE": "frequencies" in inputs}
    kind |= {
        "FILLED": kernel.spec.fill is not None,
        "VOTES": (kernel.spec.fill, kernel.spec.mask_inputs) != (None, None),
    }
    types = {"ELEMENT": problem.q.element, "REAL": real, "HAS_LSE": "lse" in results, "HAS_SINKS": "sinks" in results}
    types |= {"SINK": results["sinks"].view.element} if kernel.spec.sinks else {}
    indices = {f"x{number}": x for number, x in problem.region_inputs.items() if isinstance(x, int)}
    types |= index_type(kernel.source, [*problem.domain, *indices.values()])
    grid = {"tiles": per_batch, "slices": tile.slices, "splits": splits}
    dispatch(
        plan,
        kernel.name,
        "attention_merge.wgsl attention.wgsl",
        "\n".join([kernel.source, function(f"scale() -> {real}", [f"return {literal(problem.scale, real.name)};"])]),
        groups=tiles * shares * splits,
        threads=_KEYS,
        operands=inputs | ({"partials": Operand(partials, 4, True)} if partials else results),
        scalars={"group": problem.group, "max_keys": problem.max_keys, **grid, **index_words(indices)},
        constants={**tile.constants(), "SPLIT": splits > 1, **kind, **types},
        shared_bytes=tile.shared_bytes,
    )
    if partials:
        dispatch(
            plan,
            f"{kernel.name}_merge",
            "attention_merge.wgsl",
            "",
            groups=ceil_div(batches * tokens * heads * tile.quads, THREADS),
            threads=THREADS,
            operands={"partials": Operand(partials, 4), **results},
            scalars={"quads": tile.quads},
            constants=types,
        )


ATTENTION = Family(AttentionSpec, attention_source, plan_attention)
