"""Times the WebGPU back end by timestamp queries, against CUDA on the same card.

The peer is cuBLAS for a large product. For all else it is "streaming": torch's `x + 1` over as many bytes.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn.functional import gelu, rms_norm

import opfuse
from benchmarks.measure import check, input_sets, normal, race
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
    yield "softmax", lambda x: x.softmax(1), BF16, [(1024, 50257)]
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
