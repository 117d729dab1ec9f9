"""Launches for kernel.attention."""

from dataclasses import dataclass, replace
from typing import Any

from opfuse.cuda.maps import addressable, contiguous_copy, zeroed_words
from opfuse.cuda.plan import Kernel, Plan, TensorMap, Word, ceil_div, instance, operands_words
from opfuse.cuda.views import View
from opfuse.support.elements import I64
from opfuse.support.errors import OpfuseError

_PLAIN_THREADS = 128
_L2_BUDGET = 32 << 20  # for the keys and values of the heads that run together
_MAX_TOKENS = 2**30


@dataclass(frozen=True)
class _Tiling:
    head: int
    keys: int
    stages: int
    consumers: int

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def shared_bytes(self) -> int:
        slabs = ceil_div(self.head, 64)
        return 128 * (slabs * (self.rows + 2 * self.stages * self.keys) + self.rows) + 256


_TILINGS = (_Tiling(32, 128, 4, 2), _Tiling(64, 128, 4, 2), _Tiling(128, 128, 2, 2), _Tiling(256, 64, 2, 2))


@dataclass(frozen=True)
class _Problem:
    """An AttentionProblem of attention.cuh."""

    q: View
    k: View
    v: View
    out: View
    lse: View | None
    mask: View | None
    starts: tuple[View, View] | None
    settings: dict[str, Any]

    @property
    def scale(self) -> float:
        return float(self.settings.get("scale", max(self.q.shape[3], 1) ** -0.5))

    def words(self) -> list[Word]:
        return [
            *operands_words([self.q, self.k, self.v, self.out, self.lse, self.mask], 4),
            *operands_words(self.starts or (None, None), 1),
            self.scale,
            float(self.settings.get("softcap", 0)),
            float(self.settings.get("rope_theta", 0)),
            min(self.settings.get("window", 0), 2**32),
        ]


def plan_attention(plan: Plan, kernel: Kernel) -> None:
    problem = _problem(kernel)
    batch, queries, heads, features = problem.q.shape
    keys, value_features = problem.k.shape[1], problem.v.shape[3]
    if max(queries, keys) >= _MAX_TOKENS:
        raise OpfuseError(f"attention on the GPU takes fewer than {_MAX_TOKENS:,} tokens")
    if problem.starts is None:
        pairs = _visible_pairs(queries, keys, problem.settings.get("causal"))
        plan.steps[-1].flops = 2 * batch * heads * pairs * (features + value_features)

    tiling = next((tiling for tiling in _TILINGS if max(features, value_features) <= tiling.head), None)
    suits_tensor_cores = problem.q.element.is_half and problem.k.count and problem.v.count
    is_supported = "rope_theta" not in problem.settings and value_features % 8 == 0
    if plan.machine.is_hopper and tiling and suits_tensor_cores and is_supported:
        _plan_hopper(plan, kernel, problem, tiling)
        return
    plan.launch(
        f"{kernel.name}_plain",
        "attention_plain.cuh",
        kernel.source,
        instance("PlainAttention", "Spec"),
        blocks=ceil_div(batch * queries * heads * 32, _PLAIN_THREADS),
        threads=_PLAIN_THREADS,
        words=problem.words(),
    )


def _problem(kernel: Kernel) -> _Problem:
    q, k, v, *extras = kernel.tensors()
    out, *rest = kernel.outputs
    lse = rest[0] if rest else None
    if kernel.settings["layout"] == "packed":
        q, k, v, out = (view.with_axis(0) for view in (q, k, v, out))
        return _Problem(q, k, v, out, lse and lse.with_axis(0), None, (extras[0], extras[1]), dict(kernel.settings))
    mask = extras[0].broadcast((q.shape[0], q.shape[2], q.shape[1], k.shape[1])) if extras else None
    return _Problem(q, k, v, out, lse, mask, None, dict(kernel.settings))


def _visible_pairs(queries: int, keys: int, causal: str | None) -> int:
    side = min(queries, keys)
    triangle = side * (side + 1) // 2
    if causal == "top_left":
        return triangle + (queries - side) * keys
    return triangle + (keys - side) * queries if causal else queries * keys


def _heads_per_tile(problem: _Problem, rows: int) -> int:
    """The divisor of the group size that needs the fewest tiles; on a tie, the largest."""
    group, queries = problem.q.shape[2] // problem.k.shape[2], problem.q.shape[1]
    sequences = problem.starts[0].shape[0] - 1 if problem.starts else 0

    def tiles(heads: int) -> float:  # a packed sequence leaves half a tile empty, on average
        tokens = rows // heads
        return (queries / tokens + sequences / 2 if problem.starts else ceil_div(queries, tokens)) / heads

    return min((heads for heads in range(min(group, rows), 0, -1) if group % heads == 0), key=tiles)


def _key_map(view: View, tiling: _Tiling, is_packed: bool) -> TensorMap:
    """Axes [batch or end of block, head, key, feature]; load_block says why packed keys have two."""
    view = view.permuted([0, 2, 1, 3])
    if is_packed:
        _, heads, keys, features = view.shape
        step = view.strides[2] or 8  # a single key has no stride of its own
        view = replace(
            view,
            shape=(keys + 1, heads, tiling.keys, features),
            strides=(step, view.strides[1], step, 1),
            offset=view.offset - tiling.keys * step,
        )
    return TensorMap(view, (1, 1, tiling.keys, 64))


def _plan_hopper(plan: Plan, kernel: Kernel, problem: _Problem, tiling: _Tiling) -> None:
    q, k, v = (addressable(plan, view) for view in (problem.q, problem.k, problem.v))
    mask = problem.mask
    if mask is not None and mask.strides[3] != 1 and mask.shape[3] > 1:
        mask = contiguous_copy(plan, mask.unbroadcast(3)).broadcast(mask.shape)
    problem = replace(problem, q=q, k=k, v=v, mask=mask)

    batch, queries, query_heads, _ = q.shape
    heads = _heads_per_tile(problem, tiling.rows)
    tokens, packs = tiling.rows // heads, query_heads // heads
    token_tiles = ceil_div(queries, tokens)
    if problem.starts is not None:
        token_tiles += problem.starts[0].shape[0] + 1  # each sequence may end in a partial tile
        schedule: list[Word] = [
            tokens,
            heads,
            0,
            plan.allocate([1], I64),
            plan.allocate([token_tiles, 4], I64),
            token_tiles,
        ]
        plan.launch(
            "list_packed_tiles",
            "attention_schedule.cuh",
            "",
            "ListPackedTiles",
            blocks=1,
            threads=256,
            words=[*problem.words(), *schedule],
        )
    else:
        head_bytes = k.shape[1] * (k.shape[3] + v.shape[3]) * k.element.size
        section = min(max(_L2_BUDGET // head_bytes, 1) * (packs // k.shape[2]), batch * packs)
        costs_vary = "causal" in problem.settings or "window" in problem.settings
        needs_tickets = costs_vary and batch * packs * token_tiles > plan.machine.multiprocessors
        schedule = [tokens, heads, section, zeroed_words(plan, 1) if needs_tickets else None, None, 0]

    is_scaled = mask is not None or "softcap" in problem.settings or not 1e-20 < problem.scale < 1e20
    plan.launch(
        f"{kernel.name}_d{tiling.head}",
        "attention_sm90.cuh",
        kernel.source,
        instance("HopperAttention", "Spec", tiling.head, tiling.keys, tiling.stages, tiling.consumers, is_scaled),
        blocks=min(batch * packs * token_tiles, plan.machine.multiprocessors),
        threads=128 * (1 + tiling.consumers),
        shared_bytes=tiling.shared_bytes,
        maps=[
            TensorMap(q, (1, tokens, heads, 64)),
            *(_key_map(view, tiling, bool(problem.starts)) for view in (k, v)),
        ],
        words=[*problem.words(), *schedule],
        is_tuned=True,
    )
