"""Times the WebGPU back end by timestamp queries, against CUDA on the same card.

The peer is cuBLAS for a large product. For all else it is "streaming": torch's `x + 1` over as many bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch.nn.functional import gelu, rms_norm

import opfuse
from benchmarks.measure import check, input_sets, normal, race
from opfuse import build
from opfuse.cli.bench import time_steps

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
_TOLERANCES = {torch.int32: 0, F32: 2e-5, F16: 4e-3, BF16: 2e-2}
Case = tuple[str, Callable[..., object], torch.dtype, Sequence[tuple[int, ...]]]


def _add_and_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return rms_norm(total, weight.shape, weight, 1e-6), total


def _cases() -> Iterator[Case]:
    rows, square = (16384, 4096), (4096, 4096)
    for dtype in (F32, BF16):
        yield "x + 1", lambda x: x + 1, dtype, [rows]
        yield "add + RMS norm", _add_and_norm, dtype, [rows, rows, (4096,)]
        yield "softmax", lambda x: x.softmax(1), dtype, [rows]
    for shape in ((16384, 5120), (1024, 50256), (1024, 50257)):
        yield "softmax", lambda x: x.softmax(1), BF16, [shape]
    yield "cumsum", lambda x: x.cumsum(0, dtype=x.dtype), torch.int32, [(2**26,)]
    yield "cumsum", lambda x: x.cumsum(1), F32, [square]
    yield "cumsum on axis 0", lambda x: x.cumsum(0), F32, [square]
    yield "product", lambda x, w: x @ w, F16, [(1, 4096), (4096, 14336)]
    yield "product, transposed", lambda x, w: x @ w.T, F16, [(1, 4096), (14336, 4096)]
    yield (
        "product + bias + GELU + residual",
        lambda x, w, b, r: gelu(x @ w + b) + r,
        F32,
        [square, square, (4096,), square],
    )


def rows() -> Iterator[dict[str, object]]:
    for name, function, dtype, shapes in _cases():
        inputs = [normal(*shape, scale=3 if dtype is torch.int32 else 0.3, dtype=dtype) for shape in shapes]
        program = opfuse.compile(opfuse.from_torch(function, [each.cpu() for each in inputs])[0], target="webgpu")
        placed = [opfuse.to_webgpu(each) for each in inputs]
        results, expected = program(*inputs), function(*(each.double() for each in inputs))
        first, reference = (each[0] if isinstance(each, tuple) else each for each in (results, expected))
        check(first, reference, _TOLERANCES[dtype])
        steps = time_steps(program, placed)
        if name.startswith("product +"):
            peer, contender, sets = "cuBLAS", torch.matmul, [inputs[:2]]
        else:
            count = sum(step.bytes or 0 for step, _ in steps) // 8
            peer, contender, sets = (
                "streaming",
                lambda x: x + 1,
                input_sets(lambda count=count: [normal(count, dtype=F32)]),
            )
        own, theirs = sum(seconds for _, seconds in steps) * 1e6, race({peer: contender}, sets)[peer]
        sizes = " by ".join(" x ".join(map(str, shape)) for shape in shapes[: 2 if "product" in name else 1])
        case = f"{name}, {sizes} {str(dtype).removeprefix('torch.')}"
        yield {"case": case, "opfuse": own, "peer": peer, "its time": theirs, "speed over the peer": theirs / own}


def _stored(name: str, n: int, k: int) -> list[torch.Tensor]:
    """Returns random weights for a program in examples/quantised."""

    def codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)

    groups, words, bytes_ = k // 128, torch.int32, torch.uint8
    return {
        "int8": lambda: [codes(torch.int8, n, k), torch.rand(n, 1, dtype=BF16)],
        "compressed_tensors": lambda: [codes(words, n, k // 8), torch.rand(n, groups, dtype=BF16)],
        "gptq": lambda: [codes(words, k // 8, n), codes(words, groups, n // 8), torch.rand(groups, n, dtype=F16)],
        "mxfp4": lambda: [codes(bytes_, n, k // 32, 16), codes(bytes_, n, k // 32) % 8 + 120],
    }[name]()


def quantised_rows(n: int = 14336, k: int = 4096) -> Iterator[dict[str, object]]:
    """Times products with quantised weights, beside the same product in bf16."""

    def timed(source: object, dtype: torch.dtype, weights: list[torch.Tensor]) -> dict[str, float]:
        program, placed = opfuse.compile(source, target="webgpu"), list(map(opfuse.to_webgpu, weights))
        inputs = {m: [opfuse.to_webgpu(torch.randn(m, k).to(dtype)), *placed] for m in (1, 16, 512)}
        return {f"m = {m}": sum(each for _, each in time_steps(program, given)) * 1e6 for m, given in inputs.items()}

    plain = build.module(
        lambda x, w: build.matmul(x, build.transpose(w, perm=[1, 0])), x="tensor<?x?xbf16>", w="tensor<?x?xbf16>"
    )
    yield {"weights": "bf16", **timed(plain, BF16, [torch.randn(n, k).bfloat16()])}
    for name in ("int8", "compressed_tensors", "gptq", "mxfp4"):
        source = Path(__file__).parent.parent / "examples" / "quantised" / f"{name}.mlir"
        yield {"weights": name, **timed(source, F16 if name == "gptq" else BF16, _stored(name, n, k))}
