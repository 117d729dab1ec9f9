"""Writes the scores and the mask of kernel.attention, and plans its dispatches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opfuse.backends.base.attention import AttentionOperands
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.webgpu.codegen import function, literal, type_of
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS
from opfuse.backends.webgpu.limits import AdapterInfo
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import AttentionOp, AttentionSpec
from opfuse.dialects.values import element
from opfuse.reference.layers import theta_frequencies
from opfuse.support.elements import F64, I1

_KEYS = 128  # in a block, and so the threads in a workgroup
_MAX_WINDOW = 1 << 30  # as long as any sequence


def _score_ops(op: AttentionOp, real: str) -> Iterator[str]:
    """Yields an expression for each change to `score`. `at` has its batch, head, query and key."""
    extras = op.extras() if op.key_layout() == "dense" else {}

    def read(name: str) -> str:
        at = "at.x, at.y, at.z, at.w" if name.startswith(("mask", "bias")) else ""
        own, of = name.replace(".", ""), element(extras[name])
        decoded = f"decode_{of}({own}_get({own}_at({at})))"
        return decoded if of is I1 else f"{real}({decoded})"

    for position, name in enumerate(op.option("score_ops", ["softcap"] if op.softcap is not None else [])):
        if name == "softcap":
            cap = literal(op.option("softcap"), real)
            yield f"{cap} * tanh_{real}(div_{real}(score, {cap}))"
        elif name in ("where", "masked_fill"):
            yield f"select({read(f'fill.{position}')}, score, {'!' * (name != 'where')}{read(f'mask.{position}')})"
        elif name == "div":
            yield f"div_{real}(score, {read(f'scale.{position}')})"
        else:
            yield f"score + {read(f'bias.{position}')}" if name == "add" else f"score * {read(f'scale.{position}')}"
    if "mask" in extras:
        is_boolean = element(extras["mask"]) is I1
        yield f"select(lowest_{real}(), score, {read('mask')})" if is_boolean else f"score + {read('mask')}"


def attention_source(op: AttentionOp) -> str:
    real, causal, window = type_of(element(op.q)), op.option("causal"), min(op.option("window", 0), _MAX_WINDOW)
    changes = ["var score = scaled;", *(f"score = {each};" for each in _score_ops(op, real)), "return score;"]
    conditions = ["key <= query"] * bool(causal) + ["query - key < i32(WINDOW)"] * bool(window)
    parts = [
        f"const TOP_LEFT = {str(causal == 'top_left').lower()};",
        f"const SKIPS_LATER_KEYS = {str(bool(causal) and op.causal_fill is None).lower()};",
        f"const WINDOW = {window}u;",
        function(f"modified(scaled: {real}, at: vec4u) -> {real}", changes, op),
        function("is_visible(query: i32, key: i32) -> bool", [f"return {' && '.join(conditions) or 'true'};"]),
        function(f"hidden_score() -> {real}", [f"return {literal(op.option('causal_fill', -math.inf), real)};"]),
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
    operands |= {name.replace(".", ""): Operand(view) for name, view in problem.extras.items()}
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
    adapter.check_turns(
        ceil_div(problem.max_keys, splits * _KEYS) * (tile.steps + tile.value_lanes + 32) + walks + 4096
    )

    inputs = _inputs(plan, problem, tile)
    results = {"out": Operand(problem.out, 4, True)} | ({"lse": Operand(problem.lse, 1, True)} if problem.lse else {})
    partials = plan.allocate([splits, batches, tokens, heads, 4 + 4 * tile.quads], real) if splits > 1 else None
    kind = {"DENSE": layout == "dense", "PAGED": layout == "paged", "TREE": is_tree, "ROPE": "frequencies" in inputs}
    types = {"ELEMENT": problem.q.element, "REAL": real, "HAS_LSE": problem.lse is not None}
    grid = {"tiles": per_batch, "slices": tile.slices, "splits": splits}
    dispatch(
        plan,
        kernel.name,
        "attention_merge.wgsl attention.wgsl",
        "\n".join([kernel.source, function(f"scale() -> {real}", [f"return {literal(problem.scale, real.name)};"])]),
        groups=tiles * shares * splits,
        threads=_KEYS,
        operands=inputs | ({"partials": Operand(partials, 4, True)} if partials else results),
        scalars={"group": problem.group, "max_keys": problem.max_keys, **grid},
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
