"""Brings the three layouts of attention into the one form that its kernels take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from opfuse.backends.base.plan import Kernel, Word, operands_words
from opfuse.backends.base.views import View
from opfuse.dialects.kernel import AttentionSpec
from opfuse.dialects.kernel.attention import MAX_SCORE_OPERANDS, is_per_score, score_operand_names
from opfuse.dialects.opf.attention import LAYOUTS
from opfuse.support.errors import OpfuseError

_MAX_TOKENS = 2**30
_F32_MAX = float.fromhex("0x1.fffffep127")


@dataclass(frozen=True)
class Problem:
    """An AttentionProblem of attention.cuh."""

    name: str
    source: str
    q: View
    k: View
    v: View
    out: View
    lse: View | None
    extras: Mapping[str, View]
    spec: AttentionSpec

    @staticmethod
    def of(kernel: Kernel[AttentionSpec]) -> "Problem":
        layout = kernel.spec.layout
        q, k, v, *others = kernel.tensors()
        names = score_operand_names(kernel.spec.score_ops) or LAYOUTS[layout]
        extras, outputs = dict(zip(names, others, strict=False)), kernel.outputs
        if layout != "dense":
            q, outputs = q.with_axis(0), [view.with_axis(0) for view in outputs]
        if layout == "packed":
            k, v = k.with_axis(0), v.with_axis(0)
        if k.strides[2] == v.strides[2] == 0:  # one head, broadcast
            k, v = k.sliced(2, slice(1)), v.sliced(2, slice(1))
        for name in filter(is_per_score, extras):
            extras[name] = extras[name].broadcast((q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
        if max(q.shape[1], k.shape[1]) >= _MAX_TOKENS:
            raise OpfuseError(f"attention on the GPU takes fewer than {_MAX_TOKENS:,} tokens")
        out, lse = (*outputs, None)[:2]
        assert out is not None
        return Problem(kernel.name, kernel.source, q, k, v, out, lse, extras, kernel.spec)

    @property
    def layout(self) -> str:
        return self.spec.layout

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.layout == "dense" else self.extras["q_starts"].shape[0] - 1

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def mean_queries(self) -> float:
        return self.q.shape[0] * self.q.shape[1] / max(self.sequences, 1)

    @property
    def most_keys(self) -> int:
        """Of any one sequence."""
        pages = self.extras["page_table"].shape[1] if self.layout == "paged" else 1
        return min(pages * self.k.shape[1], _MAX_TOKENS)

    @property
    def scale(self) -> float:
        return float(max(self.q.shape[3], 1) ** -0.5 if self.spec.scale is None else self.spec.scale)

    @property
    def score_operands(self) -> list[View]:
        return list(self.extras.values()) if self.layout == "dense" else []

    @property
    def is_scaled(self) -> bool:
        """See QueryRows in attention_rows.cuh."""
        return bool(self.score_operands) or bool(self.spec.softcap) or not 1e-20 < self.scale < 1e20

    def flops(self) -> int | None:
        """Only a dense batch has sizes that the host knows."""
        if self.layout != "dense":
            return None
        batch, queries, heads, features = self.q.shape
        keys, causal = self.k.shape[1], self.spec.causal
        side = min(queries, keys)
        beyond_triangle = (queries - side) * keys if causal == "top_left" else (keys - side) * queries
        pairs = side * (side + 1) // 2 + beyond_triangle if causal else queries * keys
        return 2 * batch * heads * pairs * (features + self.v.shape[3])

    def words(self) -> list[Word]:
        extra = self.extras.get
        fill = self.spec.causal_fill or 0.0
        unused = [None] * (MAX_SCORE_OPERANDS - len(self.score_operands))
        return [
            *operands_words([self.q, self.k, self.v, self.out, self.lse], 4),
            *operands_words([extra("q_starts"), extra("k_starts") or extra("kv_lens"), extra("parents")], 1),
            *operands_words([extra("page_table")], 2),
            self.scale,
            self.spec.softcap or 0.0,
            -2 * math.log2(self.spec.rope_theta or 1) / max(self.q.shape[3], 1),
            min(self.spec.window or 0, 2**32),
            self.most_keys,
            fill,
            0.0 if self.is_scaled else min(max(fill / self.scale, -_F32_MAX), _F32_MAX),
            *operands_words([*self.score_operands, *unused], 4),
        ]
