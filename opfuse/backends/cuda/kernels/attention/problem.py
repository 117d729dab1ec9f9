"""Converts the three layouts of attention to the one form that its kernels take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import View
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel.attention import MAX_SCORE_OPERANDS, AttentionSpec, is_per_score, score_operand_names
from opfuse.dialects.opf.attention import LAYOUTS
from opfuse.support.elements import F32
from opfuse.support.errors import OpfuseError

_MAX_TOKENS = 2**30
_F32_MAX = float.fromhex("0x1.fffffep127")
_Tensor = Annotated[Operand, "Operand<4>"]
_Indices = Annotated[Operand, "Operand<1>"]


class AttentionProblem(Struct):
    q: _Tensor
    k: _Tensor
    v: _Tensor
    out: _Tensor
    lse: _Tensor  # its data may be null
    q_starts: _Indices
    k_bounds: _Indices  # the keys' starts if packed, and their lengths if paged
    parents: _Indices
    page_table: Annotated[Operand, "Operand<2>"]
    scale: float
    softcap: float
    rope_decay: float  # log2 of the ratio between neighbouring frequencies
    window: int
    max_keys: int
    causal_fill: float
    unscaled_causal_fill: float  # divided by the scale
    score_operands: Annotated[Sequence[Operand], f"Operand<4>[{MAX_SCORE_OPERANDS}]"]  # [B, H, S, T], or scalars


@dataclass(frozen=True)
class Problem:
    """Tensors are [batch, tokens, heads, features]. Packed ones have a batch of 1, and paged ones a batch per page."""

    kernel: Kernel[AttentionSpec]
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
        return Problem(kernel, q, k, v, out, lse, extras, kernel.spec)

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.spec.layout == "dense" else self.extras["q_starts"].shape[0] - 1

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def mean_queries(self) -> float:
        return self.q.shape[0] * self.q.shape[1] / max(self.sequences, 1)

    @property
    def mean_keys(self) -> float:
        """The keys of an average sequence, or if they are paged, the most that it can have."""
        return self.max_keys / max(self.sequences, 1) if self.spec.layout == "packed" else self.max_keys

    @property
    def max_keys(self) -> int:
        """The most keys that one sequence can have."""
        pages = self.extras["page_table"].shape[1] if self.spec.layout == "paged" else 1
        return min(pages * self.k.shape[1], _MAX_TOKENS)

    @property
    def scale(self) -> float:
        return float(max(self.q.shape[3], 1) ** -0.5 if self.spec.scale is None else self.spec.scale)

    @property
    def score_operands(self) -> list[View]:
        return list(self.extras.values()) if self.spec.layout == "dense" else []

    @property
    def is_prescaled(self) -> bool:
        """Whether the scores are scaled before the softmax, and not inside it. See QueryRows in attention_rows.cuh."""
        is_modified = bool(self.score_operands) or bool(self.spec.softcap)
        return is_modified or self.q.element is F32 or not 1e-20 < self.scale < 1e20

    @property
    def is_decode(self) -> bool:
        """Whether the rows of a sequence that share a KV head fit one tile of 64, on average."""
        return self.mean_queries * self.group <= 64 and self.group <= 64

    def flops(self) -> int | None:
        """Returns the number of floating-point operations, or None if that depends on lengths on the device."""
        if self.spec.layout != "dense":
            return None
        batch, queries, heads, features = self.q.shape
        keys, causal = self.k.shape[1], self.spec.causal
        side = min(queries, keys)
        beyond_triangle = (queries - side) * keys if causal == "top_left" else (keys - side) * queries
        pairs = side * (side + 1) // 2 + beyond_triangle if causal else queries * keys
        return 2 * batch * heads * pairs * (features + self.v.shape[3])

    def params(self) -> AttentionProblem:
        extra, fill = self.extras.get, self.spec.causal_fill or 0.0
        unused = [None] * (MAX_SCORE_OPERANDS - len(self.score_operands))
        return AttentionProblem(
            q=Operand.of(self.q, 4),
            k=Operand.of(self.k, 4),
            v=Operand.of(self.v, 4),
            out=Operand.of(self.out, 4),
            lse=Operand.of(self.lse, 4),
            q_starts=Operand.of(extra("q_starts"), 1),
            k_bounds=Operand.of(extra("k_starts") or extra("kv_lens"), 1),
            parents=Operand.of(extra("parents"), 1),
            page_table=Operand.of(extra("page_table"), 2),
            scale=self.scale,
            softcap=self.spec.softcap or 0.0,
            rope_decay=-2 * math.log2(self.spec.rope_theta or 1) / max(self.q.shape[3], 1),
            window=min(self.spec.window or 0, 2**32),
            max_keys=self.max_keys,
            causal_fill=fill,
            unscaled_causal_fill=0.0 if self.is_prescaled else min(max(fill / self.scale, -_F32_MAX), _F32_MAX),
            score_operands=[Operand.of(operand, 4) for operand in (*self.score_operands, *unused)],
        )
