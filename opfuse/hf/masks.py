"""The mask interface. It describes a mask in the attention ops' terms, and builds a tensor only for the rest."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from opfuse.hf.mask_terms import MaskFunction, Terms, terms_of
from opfuse.hf.pages import BasePagedCache, Pages

_ROWS_PER_START = 256


@dataclass
class Mask:
    """What a model passes to its attention in place of a mask tensor. A query sees the keys that every field allows."""

    causal: bool = False
    window: int | None = None
    visible: Tensor | None = None  # the op's boolean mask operand
    starts: Tensor | None = None  # the first row of each sequence of a packed batch, and the end
    sequence_ids: Tensor | None = None  # of each of its rows, if some sequences are not in `starts`
    pages: Pages | None = None


def _packed(segments: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns `starts` and `sequence_ids` for the `[B, S]` ids of the tokens' sequences.

    A trace cannot know how many sequences there are. It starts one at the latest start before every so many rows, so
    short sequences share one, and their ids keep them apart.
    """
    is_first = (torch.diff(segments, prepend=segments[:, :1] - 1) != 0).flatten()
    if not is_tracing(segments):
        return torch.cat([is_first, is_first.new_ones(1)]).nonzero().flatten().int(), None
    rows = torch.arange(is_first.shape[0], dtype=torch.int32, device=segments.device)
    own_start = torch.where(is_first, rows, 0).cummax(0).values
    return torch.cat([own_start[::_ROWS_PER_START], rows[-1:] + 1]), own_start


def _evaluated_on(pages: Pages, function: MaskFunction, uses_vmap: bool) -> Tensor:
    """Returns the function's value at each row and each slot of that row's sequence."""
    sequence, position = pages.sequences, pages.positions
    key = torch.arange(pages.table.shape[1] * pages.cache.page_size, device=position.device)
    if not uses_vmap:
        return function(sequence[:, None], key.new_zeros(()), position[:, None], key[None])[None, None]
    with masking_utils.TransformGetItemToIndex():
        everywhere = torch.vmap(torch.vmap(function, (None, None, None, 0)), (0, None, 0, None))
        return everywhere(sequence, key.new_zeros(()), position, key)[None, None]


def describe_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **others: Any,
) -> Mask | Tensor | None:
    """Returns the mask for `attend`. `attention_mask` is the padding: false at the keys that are not tokens."""
    has_overlay = others.get("use_vmap", False)  # a part that is the model's own code
    terms = Terms(is_whole=False) if has_overlay else terms_of(mask_function)
    mask = Mask(terms.causal, terms.window)
    if isinstance(q_offset, BasePagedCache):
        mask.pages = q_offset.begin(others["batch_size"], q_length, others["device"])
        mask.pages.window = terms.window or others.get("local_size")
        attention_mask = attention_mask if q_offset.holds_padding else None
        if not terms.is_whole:
            mask.visible = _evaluated_on(mask.pages, mask_function, has_overlay)
    else:
        # A static cache counts on the device, and holds keys that lie after the last query.
        is_aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        if not (terms.is_whole and is_aligned and (mask.causal or terms.segments is not None)):
            sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
            others["allow_is_causal_skip"] = False
            return masking_utils.sdpa_mask(
                **sizes, mask_function=mask_function, attention_mask=attention_mask, **others
            )
        if terms.segments is not None:
            mask.starts, mask.sequence_ids = _packed(terms.segments)
    if attention_mask is not None:
        is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_token = is_token[:, None, None, kv_offset : kv_offset + kv_length]
        mask.visible = is_token if mask.visible is None else mask.visible & is_token
    return mask
