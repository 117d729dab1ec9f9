"""The problem that all of attention's CUDA kernels take, as parameters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from opfuse.backends.base.attention import AttentionOperands
from opfuse.backends.base.views import View
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import F32

_F32_MAX = float.fromhex("0x1.fffffep127")
_Tensor = Annotated[Operand, "Operand<4>"]
_Indices = Annotated[Operand, "Operand<1>"]
RegionInputs = Annotated[Sequence[Operand], "Operand<Spec::RANK>[greatest(Spec::Inputs::COUNT, 1)]"]


def region_operands(inputs: Iterable[View | int]) -> list[Operand]:
    """Returns the `RegionInputs`. C++ has no empty array, so there is one at least."""
    operands: list[View | int | None] = [*inputs] or [None]
    rank = max([4, *(len(each.shape) for each in operands if isinstance(each, View))])
    return [Operand.of(each, rank) for each in operands]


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
    sinks: _Indices
    block_mask: _Tensor
    scale: float
    softcap: float
    rope_decay: float  # log2 of the ratio between neighbouring frequencies
    window: int
    max_keys: int
    fill: float
    unscaled_fill: float  # divided by the scale
    inputs: RegionInputs


@dataclass(frozen=True)
class Problem(AttentionOperands):
    """The operands, with what the choice of a CUDA kernel depends on."""

    copies: Mapping[int, View] = field(default_factory=dict)  # of the regions' inputs, in layouts that load faster

    @property
    def mean_keys(self) -> float:
        """The keys of an average sequence, or if they are paged, the most that it can have."""
        return self.max_keys / max(self.sequences, 1) if self.spec.layout == "packed" else self.max_keys

    @cached_property
    def inputs(self) -> dict[int, View | int]:
        """The regions' inputs as the kernel reads them, by their position among the operands."""
        return {**self.region_inputs, **self.copies}

    @property
    def skips_blocks(self) -> bool:
        """Whether a mask tells the kernel which blocks of keys to visit."""
        return self.spec.block_mask or self.spec.bounds_inputs is not None

    @property
    def is_prescaled(self) -> bool:
        """Whether the scores are scaled before the softmax, and not inside it. See QueryRows in attention_rows.cuh."""
        is_modified = self.spec.score_inputs is not None or bool(self.spec.softcap)
        shows_fill = self.spec.fill is not None and self.lse is not None  # divided by the scale, it may overflow
        return is_modified or shows_fill or self.q.element is F32 or not 1e-20 < self.scale < 1e20

    @property
    def is_decode(self) -> bool:
        """Whether the rows of a sequence that share a KV head fit one tile of 64, on average."""
        return self.mean_queries * self.group <= 64 and self.group <= 64

    @property
    def has_options(self) -> bool:
        """Whether the kernel needs registers for more than a causal mask."""
        is_masked = self.spec.mask_inputs is not None or "parents" in self.extras or self.spec.window
        return bool(self.is_prescaled or is_masked or self.spec.rope_theta)

    def tiles_per_sequence(self, tokens: float) -> float:
        """Returns the mean number of tiles of that many queries. A ragged sequence leaves half a tile empty."""
        filled = self.mean_queries / tokens
        return math.ceil(filled) if self.spec.layout == "dense" else max(filled + 0.5, 1)

    def params(self) -> AttentionProblem:
        extra, fill = self.extras.get, self.spec.fill or 0.0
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
            sinks=Operand.of(extra("sinks"), 1),
            block_mask=Operand.of(extra("block_mask"), 4),
            scale=self.scale,
            softcap=self.spec.softcap or 0.0,
            rope_decay=-2 * math.log2(self.spec.rope_theta or 1) / max(self.q.shape[3], 1),
            window=min(self.spec.window or 0, 2**32),
            max_keys=self.max_keys,
            fill=fill,
            unscaled_fill=0.0 if self.is_prescaled else min(max(fill / self.scale, -_F32_MAX), _F32_MAX),
            inputs=region_operands(self.inputs.values()),
        )
