"""Times paged attention, with the pages in random order.

Decode and draft trees are compared with cuDNN on contiguous keys, and prefill with opfuse's own packed attention.
Latent attention is compared with "streaming", a kernel that only moves as many bytes as the cache has.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend

import opfuse
from benchmarks.attention import PACKED, packed_lengths, sdpa, table_row
from benchmarks.measure import Inputs, check, input_sets, normal, race

PAGED = """
!q = tensor<?x?x?xbf16>
!pool = tensor<?x?x?x?xbf16>
!ints = tensor<?xi32>
func.func @main(%q: !q, %k: !pool, %v: !pool, %starts: !ints, %table: tensor<?x?xi32>, %lengths: !ints{0}) -> !q {{
  %0 = opf.paged_attention %q, %k, %v, %starts, %table, %lengths{1}
      : (!q, !pool, !pool, !ints, tensor<?x?xi32>, !ints{2}) -> !q
  return %0 : !q
}}
"""
CAUSAL = PAGED.format("", ' {causal = "bottom_right"}', "")
TREE = PAGED.format(", %parents: !ints", ", %parents", ", !ints")

HEAD_SIZE, KV_HEADS = 128, 8
DECODE_CASES = [(64, 4096, 32), (1, 32768, 32), (16, 2048, 48)]  # batch, keys, heads


def ints(numbers: Sequence[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def paged(k: torch.Tensor, v: torch.Tensor, queries: Sequence[int], keys: Sequence[int], page: int = 16) -> Inputs:
    """Scatters packed keys and values over shuffled pages, and returns paged_attention's operands after q."""
    width = -(-max(keys) // page)
    table = torch.randperm(len(keys) * width, device="cuda").view(len(keys), width)
    slots = (table[..., None] * page + torch.arange(page, device="cuda")).flatten(1)
    slots = slots[torch.arange(width * page, device="cuda") < ints(keys)[:, None]]
    pools = [tensor.new_full((table.numel(), page, KV_HEADS, HEAD_SIZE), torch.nan) for tensor in (k, v)]
    for pool, tensor in zip(pools, (k, v), strict=True):
        pool.flatten(0, 1)[slots] = tensor.view(-1, KV_HEADS, HEAD_SIZE)
    return *pools, ints([0, *accumulate(queries)]), table.int(), ints(keys)


def _uniform_batch(batch: int, queries: int, keys: int, heads: int, page: int = 16) -> Inputs:
    """Returns a batch of equally long sequences: q, k and v for cuDNN, then paged_attention's operands after q."""
    q, k, v = (normal(batch, *sizes, HEAD_SIZE) for sizes in ((queries, heads), (keys, KV_HEADS), (keys, KV_HEADS)))
    return q, k, v, *paged(k, v, [queries] * batch, [keys] * batch, page)


def _against_cudnn(
    case: str, text: str, sets: Sequence[Inputs], parents: Inputs = (), mask: torch.Tensor | None = None
) -> dict[str, object]:
    program = opfuse.compile(text, target="sm_90a")

    def ours(q: torch.Tensor, _k: torch.Tensor, _v: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return program(q.flatten(0, 1), *rest, *parents)

    def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return sdpa(q, k, v, SDPBackend.CUDNN_ATTENTION, attn_mask=mask)

    check(ours(*sets[0]), cudnn(*sets[0]).flatten(0, 1).float(), 2e-2)
    return table_row(case, "cuDNN, dense mask" if parents else "cuDNN", race({"opfuse": ours, "peer": cudnn}, sets))


def _decode(batch: int, keys: int, heads: int, page: int = 16) -> dict[str, object]:
    sets = input_sets(lambda: _uniform_batch(batch, 1, keys, heads, page))
    return _against_cudnn(f"decode, {batch} x {keys} keys, {heads}/{KV_HEADS} heads, pages of {page}", CAUSAL, sets)


def _tree(batch: int, nodes: int, keys: int) -> dict[str, object]:
    parents = [(node - 1) // 2 for node in range(nodes)]
    visible = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        visible[node] |= visible[parents[node]]
    mask = torch.cat([visible.new_ones(nodes, keys - nodes), visible], 1)
    added = torch.where(mask, 0, -torch.inf).to("cuda", torch.bfloat16)[None, None]
    sets = input_sets(lambda: _uniform_batch(batch, nodes, keys, 32))
    case = f"tree, {batch} x {nodes} nodes over {keys} keys, 32/{KV_HEADS} heads, pages of 16"
    return _against_cudnn(case, TREE, sets, [ints(parents * batch)], added)


def _prefill(page: int = 16) -> dict[str, object]:
    lengths = packed_lengths(2033)
    over_pages, packed = (opfuse.compile(text, target="sm_90a") for text in (CAUSAL, PACKED))

    def make() -> Inputs:
        q, k, v = (normal(sum(lengths), heads, HEAD_SIZE) for heads in (32, KV_HEADS, KV_HEADS))
        return q, k, v, *paged(k, v, lengths, lengths, page)

    contenders = {
        "opfuse": lambda q, _k, _v, *rest: over_pages(q, *rest),
        "peer": lambda q, k, v, _k, _v, starts, *_: packed(q, k, v, starts),
    }
    sets = input_sets(make)
    check(contenders["opfuse"](*sets[0]), contenders["peer"](*sets[0]).float(), 2e-2)
    return table_row(f"prefill of the packed lengths, pages of {page}", "opfuse, packed", race(contenders, sets))


def _latent(batch: int, keys: int, heads: int, page: int = 64) -> dict[str, object]:
    """Times the decode of multi-head latent attention, whose values are the first 512 of each key's 576 features."""
    program, pages = opfuse.compile(CAUSAL, target="sm_90a"), batch * keys // page
    table = torch.randperm(pages, device="cuda").view(batch, -1).int()
    indices = ints(range(batch + 1)), table, ints([keys] * batch)
    sets = input_sets(lambda: (normal(batch, heads, 576), normal(pages, page, 1, 576)))
    contenders = {
        "opfuse": lambda q, pool: program(q, pool, pool[..., :512], *indices),
        "peer": lambda _, pool: pool[: pages // 2] + 1,
    }
    q, pool = sets[0]
    k = pool[table[-1]].flatten(0, 1)[None].float()
    expected = sdpa(q[None, -1:].float(), k, k[..., :512], SDPBackend.MATH)
    check(contenders["opfuse"](q, pool)[-1], expected[0, 0], 2e-2)
    case = f"latent decode, {batch} x {keys} keys, {heads}/1 heads of 576, pages of {page}"
    return table_row(case, "streaming", race(contenders, sets))


def rows() -> Iterator[dict[str, object]]:
    yield from (_decode(*case) for case in DECODE_CASES)
    yield _latent(64, 4096, 16)
    yield _tree(16, 64, 2048)
    yield _prefill()
    yield _decode(*DECODE_CASES[0], page=1)
    yield _prefill(page=1)
