"""What the paged caches share: the operands of one forward pass, and the way that they reach the attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from opfuse.support.errors import OpfuseError

PAGE_SIZE = 64
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass
class Pages:
    """Where the N rows of one forward pass stand in a paged cache."""

    cache: "BasePagedCache"
    starts: Tensor  # the `q_starts`, `page_table` and `kv_lens` of paged_attention
    table: Tensor
    lengths: Tensor
    sequences: Tensor  # each row's sequence, its position in that, and its slot in the flattened pools
    positions: Tensor
    slots: Tensor
    window: int | None = None  # the most keys that the mask lets a row see


class BasePagedCache(Cache):  # type: ignore[misc]
    """A cache whose `update` stores nothing: each attention appends the keys and values that it gets.

    So a model may do what it likes to them in between, such as expanding a latent, or sharing them among layers.
    """

    holds_padding = True  # and so needs the attention_mask

    def __init__(self, config: PreTrainedConfig, page_size: int) -> None:
        super().__init__(layers=[])
        self.config, self.page_size = config.get_text_config(decoder=True), page_size
        if config.is_encoder_decoder:
            raise OpfuseError("a paged cache is for decoders, and this model is an encoder-decoder")
        for kind in sorted(set(getattr(self.config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
            raise OpfuseError(f"a paged cache holds only keys and values, and this model has '{kind}' layers")

    def begin(self, batch: int, count: int, device: torch.device) -> Pages:
        """Starts a pass over `[batch, count]` tokens. It is called for each mask, before the model's first layer."""
        raise NotImplementedError

    def append(self, pages: Pages, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the rows `[N, G, D]` of the attention that is running, and returns its two pools."""
        raise NotImplementedError

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """Returns the cache itself, since this is all that transformers hands from a cache to the mask interface."""
        return self

    def __bool__(self) -> bool:
        return True
