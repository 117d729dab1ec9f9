"""Times one Llama-3-8B layer, from the unfused programs in examples/, against eager torch and torch.compile."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opfuse
from benchmarks.measure import Contender, Inputs, check, input_sets, normal, race
from benchmarks.serving import ints, paged

EXAMPLES = Path(__file__).parent.parent / "examples"
WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, THETA = 4096, 14336, 32, 8, 128, 5e5
TOKENS = 2048


def weights() -> Inputs:
    """Returns the layer's random weights, in the order that `torch_layer` and the examples take them."""

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return normal(rows, columns, scale=columns**-0.5)

    attention = (matrix(heads * HEAD_SIZE, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    return normal(WIDTH), *attention, normal(WIDTH), matrix(HIDDEN, WIDTH), matrix(HIDDEN, WIDTH), matrix(WIDTH, HIDDEN)


def rope_tables(positions: torch.Tensor) -> Inputs:
    """Returns rope's cos and sin tables. They are computed ahead, so torch's time does not include them."""
    angles = positions[:, None] * THETA ** -(torch.arange(0, HEAD_SIZE, 2, device="cuda").double() / HEAD_SIZE)
    return [table.repeat(1, 2).bfloat16() for table in (angles.cos(), angles.sin())]


def torch_layer(x: torch.Tensor, tables: Inputs, cache: Inputs, *parameters: torch.Tensor) -> torch.Tensor:
    """Computes the layer in torch. Given a KV cache, it decodes one token and writes it to the cache's last slot."""
    norm1, wq, wk, wv, wo, norm2, gate, up, down = parameters

    def rope(heads: torch.Tensor) -> torch.Tensor:
        low, high = heads.chunk(2, -1)
        return heads * tables[0] + torch.cat([-high, low], -1) * tables[1]

    normed = functional.rms_norm(x, [WIDTH], norm1, 1e-5)
    q, k, v = ((normed @ w.T).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for w in (wq, wk, wv))
    q, k = rope(q), rope(k)
    if cache:
        slot = torch.full((1,), TOKENS - 1, device=x.device)
        k, v = (old.index_copy_(2, slot, new) for old, new in zip(cache, (k, v), strict=True))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=not cache, enable_gqa=True)
    y = x + attended.transpose(1, 2).flatten(2) @ wo.T
    normed = functional.rms_norm(y, [WIDTH], norm2, 1e-5)
    return y + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T


def prefill(batch: int) -> tuple[Contender, Contender, list[Inputs]]:
    """Returns the function that calls opfuse, the one that calls torch, and the input sets that both take.

    The one for torch takes `torch_layer`, eager or compiled, before the inputs.
    """
    program, positions = opfuse.compile(EXAMPLES / "llama_prefill.mlir"), ints(range(TOKENS))
    tables = rope_tables(positions)
    sets = input_sets(lambda: [normal(batch, TOKENS, WIDTH), *weights()])
    return lambda x, *rest: program(x, positions, *rest), lambda layer, x, *rest: layer(x, tables, (), *rest), sets


def decode(batch: int) -> tuple[Contender, Contender, list[Inputs]]:
    """Returns the same as `prefill`, for one decode step. opfuse reads a paged KV cache, and torch a contiguous one."""
    program, positions = opfuse.compile(EXAMPLES / "llama_decode.mlir"), ints([TOKENS - 1] * batch)
    tables = rope_tables(positions[:1])

    def make() -> Inputs:
        k, v = (normal(batch, TOKENS, KV_HEADS, HEAD_SIZE) for _ in "kv")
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
    """Returns the peak memory that one call allocates, which includes its result but not its inputs."""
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
