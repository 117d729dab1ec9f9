"""The attention interface: it runs a layer on the dense, the packed or the paged op, as its mask says."""

from typing import Any

import torch
from torch import Tensor

from opfuse import torch_ops  # noqa: F401 (it defines the ops)
from opfuse.hf.masks import Mask
from opfuse.support.errors import OpfuseError


def _with_bias(visible: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if visible is None or bias is None:
        return bias if visible is None else visible
    return torch.where(visible, bias, -torch.inf) if visible.dtype is torch.bool else visible + bias


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, E]`, as transformers expects. `s_aux` holds the sinks."""
    if dropout:
        raise OpfuseError("opfuse's attention has no dropout: call model.eval()")
    mask = attention_mask
    if not isinstance(mask, Mask):
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = Mask(causal=mask is None and bool(is_causal), visible=mask)
    q, k, v = (each.transpose(1, 2) for each in (query, key.to(query.dtype), value.to(query.dtype)))
    options: dict[str, Any] = {
        "mask": _with_bias(mask.visible, position_bias),
        "sinks": None if s_aux is None else s_aux.flatten(),
        "scale": scaling,
        "softcap": softcap or None,
        "causal": "bottom_right" if mask.causal else None,
        "window": mask.window,
    }
    q_starts, k_starts, ids = mask.starts, mask.starts, mask.sequence_ids
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        q_starts, k_starts, ids = cu_seq_lens_q.to(q.device, torch.int32), cu_seq_lens_k.to(q.device, torch.int32), None
    if mask.pages is None and q_starts is None:
        return torch.ops.opfuse.attention(q, k, v, **options), None

    batch, length = q.shape[:2]
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    if (pages := mask.pages) is not None:
        if q_starts is not None or position_bias is not None:
            raise OpfuseError(f"a paged cache takes no {'position_bias' if q_starts is None else 'cu_seq_lens_q'}")
        pools = pages.cache.append(pages, k, v)
        rows = torch.ops.opfuse.paged_attention(q, *pools, pages.starts, pages.table, pages.lengths, **options)
    else:
        if (operand := options["mask"]) is not None and batch > 1:  # in the coordinates of the flattened batch
            operand = operand.expand(batch, -1, length, -1).transpose(0, 1).flatten(1, 2)
            options["mask"] = operand.repeat(1, 1, batch)[None]
        if ids is not None:  # there is no padding then, so any operand is a bias
            options["mask"] = _with_bias((ids[:, None] == ids)[None, None], options["mask"])
        rows = torch.ops.opfuse.varlen_attention(q, k, v, q_starts, k_starts, **options)
    return rows.unflatten(0, (batch, length)), None
