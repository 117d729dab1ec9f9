"""Converts the three layouts of attention to the one form that kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import View
from opfuse.dialects.kernel.attention import MAX_TOKENS, AttentionSpec
from opfuse.dialects.opf.attention import LAYOUTS
from opfuse.support.errors import OpfuseError


def _region_positions(spec: AttentionSpec) -> tuple[int, ...]:
    return (*(spec.score_inputs or ()), *(spec.mask_inputs or ()), *(spec.bounds_inputs or ()))


@dataclass(frozen=True)
class AttentionOperands:
    """Tensors are [batch, tokens, heads, features]. Packed ones have a batch of 1, and paged ones a batch per page."""

    kernel: Kernel[AttentionSpec]
    q: View
    k: View
    v: View
    out: View
    lse: View | None
    extras: Mapping[str, View]
    spec: AttentionSpec

    @classmethod
    def of(cls, kernel: Kernel[AttentionSpec]) -> Self:
        spec, layout = kernel.spec, kernel.spec.layout
        q, k, v, *others = kernel.tensors()[: min(_region_positions(spec), default=None)]
        last = {name: others.pop() for name in ("block_mask", "sinks") if getattr(spec, name)}
        extras, outputs = dict(zip(LAYOUTS[layout], others, strict=False)) | last, kernel.outputs
        if layout != "dense":
            q, outputs = q.with_axis(0), [view.with_axis(0) for view in outputs]
        if layout == "packed":
            k, v = k.with_axis(0), v.with_axis(0)
        if k.strides[2] == v.strides[2] == 0:  # one head, broadcast
            k, v = k.sliced(2, slice(1)), v.sliced(2, slice(1))
        if max(q.shape[1], k.shape[1]) >= MAX_TOKENS:
            raise OpfuseError(f"attention on the GPU takes fewer than {MAX_TOKENS:,} tokens")
        out, lse = (*outputs, None)[:2]
        assert out is not None
        return cls(kernel, q, k, v, out, lse, extras, kernel.spec)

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
    def max_keys(self) -> int:
        """The most keys that one sequence can have."""
        pages = self.extras["page_table"].shape[1] if self.spec.layout == "paged" else 1
        return min(pages * self.k.shape[1], MAX_TOKENS)

    @property
    def domain(self) -> tuple[int, int, int, int]:
        """The sizes along batch, head, query and key of the points at which the regions run."""
        return self.sequences, self.q.shape[2], self.q.shape[1], self.max_keys

    @property
    def region_inputs(self) -> dict[int, View | int]:
        """The regions' inputs, by their places among the operands. Those read at the point have the domain's shape."""
        inputs = {position: self.kernel.inputs[position] for position in _region_positions(self.spec)}
        return {
            position: x.broadcast(self.domain) if isinstance(x, View) and position in self.spec.pointwise else x
            for position, x in inputs.items()
        }

    @property
    def scale(self) -> float:
        return float(max(self.q.shape[3], 1) ** -0.5 if self.spec.scale is None else self.spec.scale)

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
