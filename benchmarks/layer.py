"""One Llama-3-8B layer, from the unfused programs in examples/, against torch eager and torch.compile."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opfuse
from benchmarks.measure import Contender, Inputs, check, input_sets, normal, race
from benchmarks.serving import ints, paged

EXAMPLES = Path(__file__).parent.parent / "examples"
WIDTH, HIDDEN, HEADS, GROUPS, FEATURES, THETA = 4096, 14336, 32, 8, 128, 5e5
TOKENS = 2048


def weights() -> Inputs:
    def matrix(rows: int, columns: int) -> torch.Tensor:
        return normal(rows, columns, scale=columns**-0.5)

    attention = (matrix(heads * FEATURES, WIDTH) for heads in (HEADS, GROUPS, GROUPS, HEADS))
    return normal(WIDTH), *attention, normal(WIDTH), matrix(HIDDEN, WIDTH), matrix(HIDDEN, WIDTH), matrix(WIDTH, HIDDEN)


def _tables(positions: torch.Tensor) -> Inputs:
    """torch is spared the angles: it gets their cos and sin."""
    angles = positions[:, None] * THETA ** -(torch.arange(0, FEATURES, 2, device="cuda").double() / FEATURES)
    return [table.repeat(1, 2).bfloat16() for table in (angles.cos(), angles.sin())]


def torch_layer(x: torch.Tensor, tables: Inputs, cache: Inputs, *given: torch.Tensor) -> torch.Tensor:
    """With a cache, the one new token takes its last place."""
    norm1, wq, wk, wv, wo, norm2, gate, up, down = given

    def turned(heads: torch.Tensor) -> torch.Tensor:
        low, high = heads.chunk(2, -1)
        return heads * tables[0] + torch.cat([-high, low], -1) * tables[1]

    normed = functional.rms_norm(x, [WIDTH], norm1, 1e-5)
    q, k, v = ((normed @ w.T).unflatten(-1, (-1, FEATURES)).transpose(1, 2) for w in (wq, wk, wv))
    q, k = turned(q), turned(k)
    if cache:
        place = torch.full((1,), TOKENS - 1, device=x.device)
        k, v = (held.index_copy_(2, place, new) for held, new in zip(cache, (k, v), strict=True))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=not cache, enable_gqa=True)
    y = x + attended.transpose(1, 2).flatten(2) @ wo.T
    normed = functional.rms_norm(y, [WIDTH], norm2, 1e-5)
    return y + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T


def prefill(batch: int) -> tuple[Contender, Contender, list[Inputs]]:
    """Our call; the peer's, which takes its layer function first; and the inputs of both."""
    program, positions = opfuse.compile(EXAMPLES / "llama_prefill.mlir"), ints(range(TOKENS))
    tables = _tables(positions)
    sets = input_sets(lambda: [normal(batch, TOKENS, WIDTH), *weights()])
    return lambda x, *rest: program(x, positions, *rest), lambda layer, x, *rest: layer(x, tables, (), *rest), sets


def decode(batch: int) -> tuple[Contender, Contender, list[Inputs]]:
    program, positions = opfuse.compile(EXAMPLES / "llama_decode.mlir"), ints([TOKENS - 1] * batch)
    tables = _tables(positions[:1])

    def make() -> Inputs:
        k, v = (normal(batch, TOKENS, GROUPS, FEATURES) for _ in "kv")
        *pools, starts, table, lengths = paged(k, v, [1] * batch, [TOKENS] * batch)
        cache = (tensor.transpose(1, 2).contiguous() for tensor in (k, v))
        return normal(batch, 1, WIDTH), *cache, table[:, -1] * 16 + 15, *pools, starts, table, lengths, *weights()

    def ours(x: torch.Tensor, _k: torch.Tensor, _v: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return program(x[:, 0], positions, *rest)[:, None]

    return ours, lambda layer, x, k, v, *rest: layer(x, tables, (k, v), *rest[6:]), input_sets(make)


CASES = {
    "prefill, 2 x 2048": (prefill, 2),
    "decode, 1 x 2048 keys": (decode, 1),
    "decode, 16 x 2048 keys": (decode, 16),
}


def _peak_megabytes(contender: Contender, inputs: Inputs) -> float:
    """Beyond the inputs, with the result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender(*inputs)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


@torch.no_grad()
def row(case: str) -> dict[str, object]:
    build, batch = CASES[case]
    (ours, peer, sets), compiled = build(batch), torch.compile(torch_layer, dynamic=False)
    contenders = {
        "opfuse": ours,
        "eager": lambda *inputs: peer(torch_layer, *inputs),
        "torch.compile": lambda *inputs: peer(compiled, *inputs),
    }
    check(ours(*sets[0]), contenders["eager"](*sets[0]).float(), 2e-2)
    times = race(contenders, sets)
    memory = {f"peak MB, {name}": _peak_megabytes(contenders[name], sets[0]) for name in ("opfuse", "torch.compile")}
    return {"case": case, **times, "speed over torch.compile": times["torch.compile"] / times["opfuse"], **memory}


def rows() -> Iterator[dict[str, object]]:
    yield from map(row, CASES)
