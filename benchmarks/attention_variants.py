"""Times attention with masks and biases that are written in plain torch, through `torch.compile(backend="opfuse")`.

The peer is compiled `flex_attention`, which is given its block mask ready-made. opfuse derives its own each call.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention import table_row
from benchmarks.measure import check, input_sets, normal, race
from opfuse.frontends.torch.backend import backend

Tensor = torch.Tensor
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
_compile = partial(torch.compile, dynamic=False, fullgraph=True)
_sdpa = partial(functional.scaled_dot_product_attention, enable_gqa=True)


def _qkv(batch: int, queries: int, keys: int) -> list[Tensor]:
    sizes = (HEADS, queries), (KV_HEADS, keys), (KV_HEADS, keys)
    return [normal(batch, heads, tokens, HEAD_SIZE) for heads, tokens in sizes]


def _against_flex(
    case: str, batch: int, tokens: int, mask_mod: MaskMod, score_mod: Callable[..., Tensor] | None = None
) -> dict[str, object]:
    """opfuse runs the same `flex_attention` if there is a score to change, and otherwise a call with a dense mask."""
    torch.compiler.reset()
    block_mask = create_block_mask(mask_mod, batch, None, tokens, tokens)

    def flex(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, at = (torch.arange(size, device=q.device) for size in (batch, tokens))
        return _sdpa(q, k, v, mask_mod(rows[:, None, None, None], rows[:1], at[:, None], at))

    contenders = {"opfuse": _compile(flex if score_mod else dense, backend=backend), "peer": _compile(flex)}
    sets = input_sets(lambda: _qkv(batch, tokens, tokens))
    check(contenders["opfuse"](*sets[0]), contenders["peer"](*sets[0]).float(), 2e-2)
    return table_row(case, "flex_attention", race(contenders, sets))


def _causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return k <= q


def alibi(batch: int = 4, tokens: int = 4096) -> dict[str, object]:
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)
    case = f"ALiBi, causal, {batch} x {tokens}"
    return _against_flex(case, batch, tokens, _causal, lambda score, b, h, q, k: score + slopes[h] * (k - q))


def window(tokens: int = 8192, width: int = 1024) -> dict[str, object]:
    case = f"window of {width}, 1 x {tokens}, a mask from `arange`"
    return _against_flex(case, 1, tokens, lambda b, h, q, k: (k <= q) & (q - k < width))


def documents(tokens: int = 16384, length: int = 700) -> dict[str, object]:
    ids = torch.arange(tokens, device="cuda") // length
    case = f"documents of {length}, causal, 1 x {tokens}, from ids"
    return _against_flex(case, 1, tokens, lambda b, h, q, k: (k <= q) & (ids[q] == ids[k]))


def prefixes(batch: int = 4, tokens: int = 2048) -> dict[str, object]:
    lengths = torch.arange(batch, device="cuda") * 300 + 100
    case = f"causal after a prefix of its own length, {batch} x {tokens}"
    return _against_flex(case, batch, tokens, lambda b, h, q, k: (k <= q) | (k < lengths[b]))


def static_cache(batch: int = 16, slots: int = 8192, filled: int = 500, is_dense: bool = False) -> dict[str, object]:
    """Times decode over a cache that is mostly empty, against decode over a cache that is just large enough."""
    torch.compiler.reset()
    lengths, small = torch.full((batch, 1, 1, 1), filled, device="cuda"), 1 << (filled - 1).bit_length()
    mask = torch.arange(slots, device="cuda") < lengths

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _sdpa(q, k, v, mask if is_dense else torch.arange(slots, device=q.device) < lengths)

    ours, own = _compile(masked, backend=backend), _compile(lambda q, k, v: _sdpa(q, k, v), backend=backend)
    sets = [(*_qkv(batch, 1, slots), *_qkv(batch, 1, small)) for _ in range(6)]  # their filled slots overflow L2
    q, k, v = sets[0][:3]
    check(ours(q, k, v), _sdpa(q.float(), k[:, :, :filled].float(), v[:, :, :filled].float()), 2e-2)
    times = race({"opfuse": lambda *each: ours(*each[:3]), "peer": lambda *each: own(*each[3:])}, sets)
    case = f"decode, {batch} rows, {filled} of {slots} slots filled, from {'a dense mask' if is_dense else 'lengths'}"
    return table_row(case, f"opfuse, {small} slots", times)


def latent(batch: int = 64, keys: int = 4096, heads: int = 16) -> dict[str, object]:
    torch.compiler.reset()
    ours = _compile(lambda q, k: _sdpa(q, k, k[..., :512]), backend=backend)
    sets = input_sets(lambda: (normal(batch, heads, 1, 576), normal(batch, 1, keys, 576)))
    q, k = (each[-1:].float() for each in sets[0])
    check(ours(*sets[0])[-1:], _sdpa(q, k, k[..., :512]), 2e-2)
    times = race({"opfuse": ours, "peer": lambda _, k: k[: batch // 2] + 1}, sets)
    return table_row(f"latent decode, {batch} x {keys} keys, {heads}/1 heads of 576", "streaming", times)


@torch.no_grad()
def rows() -> Iterator[dict[str, object]]:
    for case in (alibi, window, documents, prefixes, static_cache, partial(static_cache, is_dense=True), latent):
        yield case()
