"""The mask interface. It describes a mask in the attention ops' terms, and builds a tensor only for the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from opfuse.hf.pages import BasePagedCache, Pages

MaskFunction = Callable[..., Tensor]  # of the batch, head, query and key

# transformers composes a mask of closures, which are told apart by their code.
_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_REMAP = None  # this one, of later versions, counts positions from the start of each packed sequence
if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
    _REMAP = masking_utils.remap_positions_for_packed_sequence(None, None).__code__


@dataclass
class Mask:
    """What a model passes to its attention in place of a mask tensor. A query sees the keys that every field allows."""

    causal: bool = False
    window: int | None = None
    visible: Tensor | None = None  # the op's boolean mask operand
    starts: Tensor | None = None  # the first row of each sequence of a packed batch, and the end
    pages: Pages | None = None


def _captured(function: Any, name: str) -> Any:
    """Returns a variable that a nested function has captured."""
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _add_terms(function: MaskFunction, mask: Mask, segments: list[Tensor]) -> bool:
    """Adds the function to `mask`, and any sequence ids to `segments`. Returns whether it was understood in full."""
    code = getattr(function, "__code__", _add_terms.__code__)
    if code is _AND:
        return all([_add_terms(each, mask, segments) for each in _captured(function, "mask_functions")])  # noqa: C419
    if code is _REMAP:  # differences of positions stay the same within a sequence
        return _add_terms(_captured(function, "mask_function"), mask, segments)
    if code is _WINDOW and mask.window is None:
        mask.window = _captured(function, "sliding_window")
    elif code is _PACKED and not segments:
        segments.append(_captured(function, "packed_sequence_mask"))
    elif code is masking_utils.causal_mask_function.__code__:
        mask.causal = True
    elif code is not masking_utils.bidirectional_mask_function.__code__:
        return False
    return True


def _sequence_starts(segments: Tensor) -> Tensor:
    """Returns `q_starts` for the flattened `[B, S]` ids of the tokens' sequences.

    A trace cannot know how many sequences there are, so it allows for one at each token, and the rest are empty.
    """
    is_first = (torch.diff(segments, prepend=segments[:, :1] - 1) != 0).flatten()
    rows = is_first.shape[0]
    if not is_tracing(segments):
        return torch.cat([is_first, is_first.new_ones(1)]).nonzero().flatten().int()
    ends = torch.full((rows + 1,), rows, dtype=torch.int32, device=segments.device)
    row = torch.arange(rows, dtype=torch.int32, device=segments.device)
    return ends.scatter_reduce(0, is_first.cumsum(0) - 1, row, "amin")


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
    mask, segments = Mask(), list[Tensor]()
    is_understood = _add_terms(mask_function, mask, segments)
    if isinstance(q_offset, BasePagedCache):
        mask.pages = q_offset.begin(others["batch_size"], q_length, others["device"])
        attention_mask = attention_mask if q_offset.holds_padding else None
        if not is_understood:
            mask.visible = _evaluated_on(mask.pages, mask_function, others.get("use_vmap", False))
    else:
        # A static cache counts on the device, and holds keys that lie after the last query.
        is_aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        if not (is_understood and is_aligned and (mask.causal or segments)):
            sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
            others["allow_is_causal_skip"] = False
            return masking_utils.sdpa_mask(
                **sizes, mask_function=mask_function, attention_mask=attention_mask, **others
            )
        mask.starts = _sequence_starts(segments[0]) if segments else None
    if attention_mask is not None:
        is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_token = is_token[:, None, None, kv_offset : kv_offset + kv_length]
        mask.visible = is_token if mask.visible is None else mask.visible & is_token
    return mask
