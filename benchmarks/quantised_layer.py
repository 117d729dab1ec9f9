"""Times a Llama-3-8B layer in each quantised format, beside the same layer in bf16. Weights are constants."""

from collections.abc import Iterator

import torch

import opfuse
from benchmarks.layer import TOKENS, rope_tables, torch_layer, weights
from benchmarks.measure import Contender, Inputs, check, normal, race
from benchmarks.quantised_programs import GROUP, Sizes, layer
from benchmarks.serving import ints, paged

SIZES = Sizes()
NAMES = ("norm1", "wq", "wk", "wv", "wo", "norm2", "gate", "up", "down")
CASES = {
    "prefill, 2 x 2048": (False, 2, ("fp8-rows", "fp8-blocks", "int4")),
    "decode, 1 x 2048 keys": (True, 1, ("fp8-rows", "fp8-blocks", "int4")),
    "decode, 16 x 2048 keys": (True, 16, ("fp8-rows", "fp8-blocks", "int4")),
}


def quantised(format: str, weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Rounds a weight to the nearest codes. Returns the stored tensors by their suffix, and their values."""
    if format == "bf16" or weight.ndim == 1:
        return {"": weight}, weight
    (n, k), wide = weight.shape, weight.float()
    rows, columns = {"int4": (1, GROUP), "fp8-rows": (1, k), "fp8-blocks": (GROUP, GROUP)}[format]
    blocks = wide.view(n // rows, rows, k // columns, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True) / (7 if format == "int4" else 448)
    if format != "int4":
        codes = (blocks / scale).to(torch.float8_e4m3fn)
        return {"": codes.view(n, k), "_scale": scale[:, 0, :, 0]}, (codes.float() * scale).view(n, k).bfloat16()
    scale = scale.bfloat16()
    codes = (blocks / scale).round().clamp(-8, 7)
    words = ((codes.int() + 8).view(n, -1, 8) << torch.arange(0, 32, 4, device="cuda", dtype=torch.int32)).sum(-1).int()
    return {"": words, "_scale": scale[:, 0, :, 0]}, (codes * scale).view(n, k).bfloat16()


def _contender(format: str, is_decode: bool, parameters: Inputs) -> tuple[Contender, Inputs]:
    """Returns the compiled layer, and the weights that torch needs to compute the same."""
    constants, values = {}, []
    for name, weight in zip(NAMES, parameters, strict=True):
        stored, value = quantised(format, weight)
        constants |= {name + suffix: tensor for suffix, tensor in stored.items()}
        values.append(value)
    return opfuse.compile(layer(format, is_decode), constants=constants), values


@torch.no_grad()
def row(case: str) -> dict[str, object]:
    """Even in int4 the weights are twice the size of L2, so one set of them serves every call."""
    is_decode, batch, formats = CASES[case]
    positions = ints([TOKENS - 1] * batch if is_decode else range(TOKENS))
    x, parameters = normal(batch, 1 if is_decode else TOKENS, SIZES.width), weights()
    inputs, cache = [x, positions], []
    if is_decode:
        k, v = (normal(batch, TOKENS, SIZES.kv_heads, SIZES.head_size) for _ in "kv")
        *pools, starts, table, lengths = paged(k, v, [1] * batch, [TOKENS] * batch)
        inputs = [x[:, 0], positions, table[:, -1] * 16 + 15, *pools, starts, table, lengths]
        cache = [tensor.transpose(1, 2).contiguous() for tensor in (k, v)]
    contenders, tables = {}, rope_tables(positions[:1] if is_decode else positions)
    for format in ("bf16", *formats):
        contenders[format], values = _contender(format, is_decode, parameters)
        expected = torch_layer(x, tables, cache, *values).float()  # it does not quantise the activations
        check(contenders[format](*inputs).view_as(x), expected, 1e-1 if format.startswith("fp8") else 2e-2)
    times = race(contenders, [inputs])
    return {"case": case, **times, **{f"{format} over bf16": times["bf16"] / times[format] for format in formats}}


def rows() -> Iterator[dict[str, object]]:
    yield from map(row, CASES)
