"""Times everyday operations through torch.compile, on shapes that are awkward for a simple kernel."""

from collections.abc import Iterator

import torch

from benchmarks.versus_torch import Case, Operand, summary, time_cases


def case(expression: str, dtype: torch.dtype = torch.bfloat16, **operands: tuple[int, ...] | Operand) -> Case:
    given = {name: each if isinstance(each, Operand) else Operand(each, dtype) for name, each in operands.items()}
    return Case(f"x = {expression}", given)


def _attention(shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16, **bias: tuple[int, ...]) -> Case:
    return case(f"F.scaled_dot_product_attention(q, k, v, {''.join(bias)})", dtype, q=shape, k=shape, v=shape, **bias)


F32 = torch.float32
CASES = {
    "sum of 2^27 f32": case("x.sum()", F32, x=(2**27,)),
    "column sums, 65536 x 1024 f32": case("x.sum(0)", F32, x=(65536, 1024)),
    "column sums, 2^20 x 32 f32": case("x.sum(0)", F32, x=(2**20, 32)),
    "mean over the middle axis, 64 x 512 x 768": case("x.mean(1)", x=(64, 512, 768)),
    "argmax, 1 x 151936 f32": case("x.argmax(-1)", F32, x=(1, 151936)),
    "log_softmax, 1 x 151936 f32": case("x.log_softmax(-1)", F32, x=(1, 151936)),
    "log_softmax, 2048 x 128256": case("x.log_softmax(-1)", x=(2048, 128256)),
    "softmax, 4096 x 50257": case("x.softmax(-1)", x=(4096, 50257)),
    "softmax, 2^18 x 197": case("x.softmax(-1)", x=(2**18, 197)),
    "softmax over channels, 32 x 256 x 64 x 64": case("x.softmax(1)", x=(32, 256, 64, 64)),
    "group norm + SiLU, 2 x 320 x 128 x 128": case(
        "F.silu(F.group_norm(x, 32, w, b))", x=(2, 320, 128, 128), w=(320,), b=(320,)
    ),
    "bias + ReLU, 65536 x 1023": case("(x + b).relu()", x=(65536, 1023), b=(1023,)),
    "to channels-last, 64 x 3 x 224 x 224 f32": case(
        "x.contiguous(memory_format=torch.channels_last)", F32, x=(64, 3, 224, 224)
    ),
    "concat of 1024, 768 and 100 columns, 16384 rows": case(
        "torch.cat([a, b, c], 1)", a=(16384, 1024), b=(16384, 768), c=(16384, 100)
    ),
    "embedding, 32768 rows of 128256 x 2048": case(
        "F.embedding(ids, table)", ids=Operand((32768,), torch.int64, bound=128256), table=(128256, 2048)
    ),
    "sort of 2^24 f32": case("x.sort(stable=True)", F32, x=(2**24,)),
    "product, 4096 x 4096 x 4096 f32": case("x @ w.T", F32, x=(4096, 4096), w=(4096, 4096)),
    "product, 1 x 4096 x 4096 f32": case("x @ w.T", F32, x=(1, 4096), w=(4096, 4096)),
    "8192 products of 32 x 32 x 32": case("x @ w", x=(8192, 32, 32), w=(8192, 32, 32)),
    "attention, 8 x 1024, 12/12 heads of 64, f32": _attention((8, 12, 1024, 64), F32),
    "the same in bf16, with a dense bias": _attention((8, 12, 1024, 64), bias=(8, 12, 1024, 1024)),
    "attention, 1 x 4096, one head of 512": _attention((1, 1, 4096, 512)),
}


def rows() -> Iterator[dict[str, object]]:
    table = time_cases(CASES)
    yield from table + summary(table)
