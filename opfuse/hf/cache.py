"""`PagedCache`, on which a model's own `forward` and transformers' own `generate` reach the paged kernel."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import is_tracing

from opfuse.hf.pages import PAGE_SIZE, BasePagedCache, Pages
from opfuse.support.errors import OpfuseError

_NO_PASS = 1 << 30  # above every layer's index
_NEEDS = 'a PagedCache needs attn_implementation="opfuse", and no attention_mask of rank 4'


class PagedCache(BasePagedCache):
    """A cache for a model whose `attn_implementation` is "opfuse", with room for `max_cache_len` tokens a sequence.

    Its memory is allocated by the first forward pass and never moves, and it counts its tokens on the device. So one
    compiled graph serves every later step.
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int, page_size: int = PAGE_SIZE) -> None:
        super().__init__(config, page_size)
        for name, size in (("max_cache_len", max_cache_len), ("page_size", page_size)):
            if not isinstance(size, int) or size < 1:
                raise OpfuseError(f"expected {name} to be a positive int, got {size!r}")
        self._width = -(-max_cache_len // page_size)
        self._length: Any = 0  # a tensor of rank 0, from the first pass on
        self._table: Any = None
        self._pools: list[tuple[Tensor, Tensor]] = []  # for each attention, in the order in which they run
        # Of the latest pass: its tokens a sequence, the last layer that it has reached, and its attentions so far.
        self._count, self._layer, self._attentions = 0, _NO_PASS, 0

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        if self.config._attn_implementation != "opfuse":
            raise OpfuseError(_NEEDS)
        return super().get_query_offset(layer_idx)

    def begin(self, batch: int, count: int, device: torch.device) -> Pages:
        if self._table is None:
            self._length = torch.zeros((), dtype=torch.int32, device=device)
            self._table = torch.arange(batch * self._width, dtype=torch.int32, device=device).view(batch, -1).clone()
        if batch != self._table.shape[0]:
            raise OpfuseError(f"this PagedCache holds {self._table.shape[0]} sequences, and the batch has {batch}")
        length = self._length + count
        full = f"this PagedCache is full: it holds {self.get_max_length()} tokens a sequence"
        if is_tracing(length):
            torch._assert_async(length <= self.get_max_length(), full)
        elif length > self.get_max_length():
            raise OpfuseError(full)
        self._count, self._layer, self._attentions = count, -1, 0
        row = torch.arange(batch * count, dtype=torch.int32, device=device)
        sequences, positions = row // count, row % count + self._length
        slots = (sequences * self.get_max_length() + positions).long()
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * count
        return Pages(self, starts, self._table, length.expand(batch), sequences, positions, slots)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if layer_idx <= self._layer:  # the mask interface has not started a pass, so nothing would be stored
            raise OpfuseError(_NEEDS)
        self._layer = layer_idx
        return keys, values

    def append(self, pages: Pages, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._attentions == 0:
            self._length.add_(self._count)
        if self._attentions == len(self._pools):
            size = (self._table.numel(), self.page_size)
            self._pools.append((keys.new_zeros(*size, *keys.shape[1:]), values.new_zeros(*size, *values.shape[1:])))
        pools = self._pools[self._attentions]
        self._attentions += 1
        for pool, rows in zip(pools, (keys, values), strict=True):
            pool.flatten(0, 1).index_copy_(0, pages.slots, rows.detach())
        return pools

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length - self._count if layer_idx > self._layer and self._attentions else self._length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._width * self.page_size

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def reset(self) -> None:
        """Empties the cache, and keeps its memory."""
        self._length *= 0

    def crop(self, tokens: int) -> None:
        """Drops the last `-tokens` tokens or, as in transformers, keeps the first `tokens` if that is positive."""
        if self._table is not None:
            self._length.copy_(self._length.clamp(max=tokens) if tokens > 0 else (self._length + tokens).clamp(min=0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for pool in (each for pair in self._pools for each in pair):
            by_sequence = pool.unflatten(0, self._table.shape)
            by_sequence.copy_(by_sequence[beam_idx.to(pool.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        raise OpfuseError("a PagedCache cannot change its batch size")

    batch_repeat_interleave = batch_select_indices
