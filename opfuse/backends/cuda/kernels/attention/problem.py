"""The problem that all of attention's CUDA kernels take, as parameters."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.attention import AttentionOperands
from opfuse.backends.base.views import View
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel.attention import MAX_SCORE_OPERANDS
from opfuse.support.elements import F32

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


class Problem(AttentionOperands):
    """The operands, with what the choice of a CUDA kernel depends on."""

    @property
    def mean_keys(self) -> float:
        """The keys of an average sequence, or if they are paged, the most that it can have."""
        return self.max_keys / max(self.sequences, 1) if self.spec.layout == "packed" else self.max_keys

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

    @property
    def has_options(self) -> bool:
        """Whether the kernel needs registers for more than a causal mask."""
        return bool(self.is_prescaled or "parents" in self.extras or self.spec.window or self.spec.rope_theta)

    def tiles_per_sequence(self, tokens: float) -> float:
        """Returns the mean number of tiles of that many queries. A ragged sequence leaves half a tile empty."""
        filled = self.mean_queries / tokens
        return math.ceil(filled) if self.spec.layout == "dense" else max(filled + 0.5, 1)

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
