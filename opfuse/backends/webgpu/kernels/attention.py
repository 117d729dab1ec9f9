"""Writes the scores and the mask of kernel.attention, and plans its dispatches."""

import math
from collections.abc import Iterator

import numpy as np

from opfuse.backends.base.attention import AttentionOperands
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.webgpu.codegen import function, literal, type_of
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS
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


def _shared_bytes(rows: int, features: int, size: int) -> int:
    return rows * (size * (features + _KEYS + 8) + 12 + _KEYS // 8) + 8 * _KEYS + 64


def plan_attention(plan: Plan, kernel: Kernel[AttentionSpec]) -> None:
    problem, adapter, spec = AttentionOperands.of(kernel), adapter_of(plan), kernel.spec
    plan.steps[-1].flops = problem.flops()
    (batches, tokens, heads, features), values, real = problem.q.shape, problem.v.shape[3], problem.q.element.compute
    step = 8 if problem.q.element.size == 2 else 4
    steps, quads = ceil_div(features, step), max(ceil_div(values, 4), 1)
    rows = min(max(power_of_two(math.ceil(problem.mean_queries * problem.group)), 4), 64 // real.size)
    while rows > 4 and (
        batches * tokens * heads < rows * FULL_GRID
        or _shared_bytes(rows, steps * step, real.size) > adapter.shared_bytes
    ):
        rows //= 2
    lanes = min(power_of_two(quads), _KEYS)
    slices, per_batch = ceil_div(quads, lanes), ceil_div(tokens * problem.group, rows)
    tiles = batches * per_batch if spec.layout == "dense" else tokens * problem.group // rows + problem.sequences + 2
    shares = problem.k.shape[2] * slices
    splits = max(min(4 * FULL_GRID // (batches * per_batch * shares), ceil_div(problem.max_keys, 2 * _KEYS)), 1)
    walks = 2 * tokens * ceil_div(tokens, _KEYS) if "parents" in problem.extras else 0
    adapter.check_turns(ceil_div(problem.max_keys, splits * _KEYS) * (steps + lanes + 32) + walks + 4096)

    results = {"out": Operand(problem.out, 4, True)} | ({"lse": Operand(problem.lse, 1, True)} if problem.lse else {})
    partials = plan.allocate([splits, batches, tokens, heads, 4 + 4 * quads], real) if splits > 1 else None
    operands = {"q": Operand(problem.q, step), "k": Operand(problem.k, step), "v": Operand(problem.v, 4)}
    operands |= {name.replace(".", ""): Operand(view) for name, view in problem.extras.items()}
    if spec.rope_theta and features:
        each = theta_frequencies(spec.rope_theta, features)
        operands["frequencies"] = Operand(plan.allocate([features], F64, np.concatenate([-each, each])))
    types = {"ELEMENT": problem.q.element, "REAL": real, "HAS_LSE": problem.lse is not None}
    dispatch(
        plan,
        kernel.name,
        "attention_merge.wgsl attention.wgsl",
        "\n".join([kernel.source, function(f"scale() -> {real}", [f"return {literal(problem.scale, real.name)};"])]),
        groups=tiles * shares * splits,
        threads=_KEYS,
        operands=operands | ({"partials": Operand(partials, 4, True)} if partials else results),
        scalars={
            "group": problem.group,
            "tiles": per_batch,
            "slices": slices,
            "splits": splits,
            "max_keys": problem.max_keys,
        },
        constants={
            **{"ROWS": rows, "ROW_QUADS": rows // 4, "VALUE_LANES": lanes, "KEY_GROUPS": _KEYS // lanes},
            **{"FEATURES": features, "STEP": step, "STEP_QUADS": step // 4, "STEPS": steps},
            **{"QUERY_QUADS": max(rows * steps * step // 4, 1), "SPLIT": splits > 1, "ROPE": "frequencies" in operands},
            **{"DENSE": spec.layout == "dense", "PAGED": spec.layout == "paged", "TREE": "parents" in problem.extras},
            **types,
        },
        shared_bytes=_shared_bytes(rows, steps * step, real.size),
    )
    if partials:
        dispatch(
            plan,
            f"{kernel.name}_merge",
            "attention_merge.wgsl",
            "",
            groups=ceil_div(batches * tokens * heads * quads, THREADS),
            threads=THREADS,
            operands={"partials": Operand(partials, 4), **results},
            scalars={"quads": quads},
            constants=types,
        )


ATTENTION = Family(AttentionSpec, attention_source, plan_attention)
