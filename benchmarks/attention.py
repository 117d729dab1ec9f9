"""Times dense attention against cuDNN, and packed attention against FlashAttention-2, both called through torch.

`kind_rows` times other types, sizes and masks against whichever kernel torch picks for them.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opfuse
from benchmarks.measure import check, input_sets, normal, race
from benchmarks.versus_torch import Case, Operand, time_cases

DENSE = """
!t = tensor<?x?x?x?xbf16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {{
  %0 = opf.attention %q, %k, %v {} : (!t, !t, !t) -> !t
  return %0 : !t
}}
"""

PACKED = """
!t = tensor<?x?x?xbf16>
func.func @main(%q: !t, %k: !t, %v: !t, %starts: tensor<?xi32>) -> !t {
  %0 = opf.varlen_attention %q, %k, %v, %starts, %starts {causal = "bottom_right"}
      : (!t, !t, !t, tensor<?xi32>, tensor<?xi32>) -> !t
  return %0 : !t
}
"""

DENSE_CASES = [  # batch, tokens, heads, KV heads, head size, causal
    (4, 4096, 48, 8, 128, True),
    (4, 4096, 32, 8, 128, True),
    (4, 4096, 32, 8, 128, False),
    (1, 16384, 32, 8, 128, True),
    (16, 1024, 32, 8, 128, True),
    (32, 512, 12, 12, 64, False),
    (4, 4096, 8, 8, 256, True),
]
PACKED_CASES = [(2033, 32, 8, 128), (497, 128, 16, 32)]  # the argument of packed_lengths, heads, KV heads, head size


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, backend: SDPBackend, **options: object) -> torch.Tensor:
    """Runs torch's attention on the given back end, with tensors laid out as [..., tokens, heads, head size]."""
    with sdpa_kernel(backend):
        heads_first = (tensor.transpose(-3, -2) for tensor in (q, k, v))
        return functional.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(-3, -2)


def _check_sequence(result: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> None:
    """Checks one sequence against an f32 reference.

    Only the query heads of the last KV head are checked, since the scores of all heads would not fit in memory.
    """
    group = q.shape[-2] // k.shape[-2]
    operands = (q[None, :, -group:].float(), k[None, :, -1:].float(), v[None, :, -1:].float())
    check(result[:, -group:], sdpa(*operands, SDPBackend.MATH, is_causal=causal)[0], 2e-2)


def table_row(case: str, against: str, times: dict[str, float]) -> dict[str, object]:
    return {"case": case, "against": against, **times, "speed over the peer": times["peer"] / times["opfuse"]}


def _dense(
    batch: int, tokens: int, heads: int, kv_heads: int, head_size: int, causal: bool, target: str = "sm_90a"
) -> dict[str, object]:
    program = opfuse.compile(DENSE.format('{causal = "top_left"}' if causal else ""), target=target)
    backend = SDPBackend.CUDNN_ATTENTION if target == "sm_90a" else SDPBackend.FLASH_ATTENTION
    sets = input_sets(lambda: [normal(batch, tokens, count, head_size) for count in (heads, kv_heads, kv_heads)])

    def peer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return sdpa(q, k, v, backend, is_causal=causal)

    result = program(*sets[0])
    _check_sequence(result[-1], *(tensor[-1] for tensor in sets[0]), causal)
    check(result, peer(*sets[0]).float(), 2e-2)
    times = race({"opfuse": program, "peer": peer}, sets)
    case = f"{batch} x {tokens}, {heads}/{kv_heads} heads of {head_size}{', causal' if causal else ''}"
    if target == "sm_90a":
        return table_row(case, "cuDNN", times)
    return table_row(f"{case}, target {target}", "FlashAttention-2", times)


def packed_lengths(modulus: int) -> list[int]:
    """Returns 32 uneven sequence lengths, each from 16 to below 16 + `modulus`."""
    return [16 + 37 * i * i % modulus for i in range(32)]


def _packed(modulus: int, heads: int, kv_heads: int, head_size: int) -> dict[str, object]:
    lengths = packed_lengths(modulus)
    bounds, longest = [0, *accumulate(lengths)], max(lengths)
    starts = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    program = opfuse.compile(PACKED, target="sm_90a")
    sets = input_sets(
        lambda: [*(normal(bounds[-1], count, head_size) for count in (heads, kv_heads, kv_heads)), starts]
    )

    def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, longest, longest, 0.0, True, False)[0]

    result = program(*sets[0])
    for first, last in pairwise(bounds):
        _check_sequence(result[first:last], *(tensor[first:last] for tensor in sets[0][:3]), True)
    times = race({"opfuse": program, "peer": flash}, sets)
    case = f"packed, 32 lengths 16 + 37 i^2 mod {modulus}, {heads}/{kv_heads} heads of {head_size}, causal"
    return table_row(case, "FlashAttention-2", times)


def rows() -> Iterator[dict[str, object]]:
    yield from (_dense(*case) for case in DENSE_CASES)
    yield from (_packed(*case) for case in PACKED_CASES)
    yield from (_dense(*DENSE_CASES[number], target="sm_80") for number in (1, 2, 5))


def _kind(
    batch: int, queries: int, keys: int, heads: int, size: int, values: int = 0, *, f32: bool = False, **masks: Operand
) -> Case:
    """Returns a call of torch's attention, whose mask is the sum of `masks`. V's head size may differ."""
    shapes = {"q": (queries, size), "k": (keys, size), "v": (keys, values or size)}
    dtype = torch.float32 if f32 else torch.bfloat16
    qkv = {name: Operand((batch, heads, *shape), dtype, order=(0, 2, 1, 3)) for name, shape in shapes.items()}
    return Case(f"x = F.scaled_dot_product_attention(q, k, v, {' + '.join(masks)})", qkv | masks)


KINDS = {
    "f32, 2 x 2048, 16 heads of 128": _kind(2, 2048, 2048, 16, 128, f32=True),
    "f32, 2 x 1024, 8 heads of 256": _kind(2, 1024, 1024, 8, 256, f32=True),
    "f32, 1 x 512, 12 heads of 128": _kind(1, 512, 512, 12, 128, f32=True),
    "f32 decode, 32 x 2048 keys, 16 heads of 128": _kind(32, 1, 2048, 16, 128, f32=True),
    "4 x 4096, 2 heads of 512": _kind(4, 4096, 4096, 2, 512),
    "2 x 4096, 16 heads of 192, values of 128": _kind(2, 4096, 4096, 16, 192, 128),
    "4 x 2048, 8 heads of 40": _kind(4, 2048, 2048, 8, 40),
    "4 x 2048, 8 heads of 72": _kind(4, 2048, 2048, 8, 72),
    "16 x 4096 queries on 77 keys, 10 heads of 64": _kind(16, 4096, 77, 10, 64),
    "4096 x 49, 3 heads of 32": _kind(4096, 49, 49, 3, 32),
    "4096 x 8, 8 heads of 64": _kind(4096, 8, 8, 8, 64),
    "256 x 128, 12 heads of 64": _kind(256, 128, 128, 12, 64),
    "64 x 197, 12 heads of 64": _kind(64, 197, 197, 12, 64),
    "the same with a bias for each head": _kind(64, 197, 197, 12, 64, bias=Operand((1, 12, 197, 197))),
    "4 x 1024, 16 heads of 64, a bias by head and key": _kind(4, 1024, 1024, 16, 64, bias=Operand((4, 16, 1, 1024))),
    "32 x 512, 12 heads of 64, a permuted bias plus padding": _kind(
        32, 512, 512, 12, 64, bias=Operand((1, 12, 512, 512), order=(0, 2, 3, 1)), padding=Operand((32, 1, 1, 512))
    ),
}


def kind_rows() -> Iterator[dict[str, object]]:
    yield from time_cases(KINDS, with_inductor=False)
