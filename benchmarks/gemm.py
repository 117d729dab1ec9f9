"""Times gelu_tanh(a @ w.T + bias) + residual, and SwiGLU.

The baselines are cuBLAS computing only the product ("bare cuBLAS"), and torch computing the same result ("whole job").
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

import opfuse
from benchmarks.measure import Inputs, check, input_sets, normal, race

LAYER = """
func.func @main(%a: tensor<{0}?x?xbf16>, %w: tensor<{0}?x?xbf16>, %bias: tensor<?xbf16>,
                %residual: tensor<{0}?x?xbf16>) -> tensor<{0}?x?xbf16> {{
  %0 = opf.transpose %w {{perm = {1}}} : (tensor<{0}?x?xbf16>) -> tensor<{0}?x?xbf16>
  %1 = opf.matmul %a, %0 : (tensor<{0}?x?xbf16>, tensor<{0}?x?xbf16>) -> tensor<{0}?x?xbf16>
  %2 = opf.add %1, %bias : (tensor<{0}?x?xbf16>, tensor<?xbf16>) -> tensor<{0}?x?xbf16>
  %3 = opf.gelu %2 {{approximate = "tanh"}} : (tensor<{0}?x?xbf16>) -> tensor<{0}?x?xbf16>
  %4 = opf.add %3, %residual : (tensor<{0}?x?xbf16>, tensor<{0}?x?xbf16>) -> tensor<{0}?x?xbf16>
  return %4 : tensor<{0}?x?xbf16>
}}
"""

SWIGLU = """
!t = tensor<?x?xbf16>
func.func @main(%x: !t, %gate: !t, %up: !t) -> !t {
  %0 = opf.transpose %gate {perm = [1, 0]} : (!t) -> !t
  %1 = opf.transpose %up {perm = [1, 0]} : (!t) -> !t
  %2 = opf.matmul %x, %0 : (!t, !t) -> !t
  %3 = opf.matmul %x, %1 : (!t, !t) -> !t
  %4 = opf.silu %2 : (!t) -> !t
  %5 = opf.mul %4, %3 : (!t, !t) -> !t
  return %5 : !t
}
"""

SHAPES = [  # m, n, k, and optionally a batch size
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 4096, 14336),
    (16384, 768, 3072),
    (4099, 4104, 4104),
    (512, 4096, 4096),
    (16384, 3072, 768),
    (1024, 1024, 512, 32),
    (16, 4096, 14336),
    (1, 4096, 4096),
    (2048, 50257, 768),
    (4095, 4097, 4099),
]
ROW_COUNTS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]


def layer_text(batched: bool = False) -> str:
    return LAYER.format("?x", [0, 2, 1]) if batched else LAYER.format("", [1, 0])


def layer_inputs(m: int, n: int, k: int, *batch: int) -> Inputs:
    """Returns random a, w, bias and residual."""
    return normal(*batch, m, k), normal(*batch, n, k, scale=k**-0.5), normal(n), normal(*batch, m, n)


def bare(a: torch.Tensor, w: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    """Computes only the product, with cuBLAS."""
    return a @ w.mT


def whole(a: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    """Computes the layer in torch. Unless it is batched, the bias and the GELU run in cuBLASLt's epilogue."""
    if a.ndim == 2:
        return torch._addmm_activation(bias, a, w.T, use_gelu=True).add_(residual)
    return functional.gelu(torch.baddbmm(bias, a, w.mT), approximate="tanh").add_(residual)


def _row(case: str, times: dict[str, float]) -> dict[str, object]:
    return {"case": case, **times, "time over bare cuBLAS": times["opfuse"] / times["bare cuBLAS"]}


def _layer(shape: tuple[int, ...], target: str = "sm_90a") -> dict[str, float]:
    program = opfuse.compile(layer_text(len(shape) > 3), target=target)
    sets = input_sets(lambda: layer_inputs(*shape))
    a, w, bias, residual = (tensor.float() for tensor in sets[0])
    check(program(*sets[0]), functional.gelu(a @ w.mT + bias, approximate="tanh") + residual, 2e-2)
    return race({"opfuse": program, "bare cuBLAS": bare, "torch, whole job": whole}, sets)


def _swiglu(m: int, n: int, k: int) -> dict[str, float]:
    program = opfuse.compile(SWIGLU, target="sm_90a")
    sets = input_sets(lambda: (normal(m, k), normal(2 * n, k, scale=k**-0.5)))

    def ours(x: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
        return program(x, *stacked.chunk(2))

    def eager(x: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
        gate, up = bare(x, stacked).chunk(2, -1)
        return functional.silu(gate) * up

    check(ours(*sets[0]), eager(*(tensor.float() for tensor in sets[0])), 2e-2)
    return race({"opfuse": ours, "bare cuBLAS": bare, "torch, whole job": eager}, sets)


def rows() -> Iterator[dict[str, object]]:
    for shape in SHAPES:
        name = " x ".join(map(str, shape[:3]))
        yield _row(f"{shape[3]} x ({name})" if len(shape) > 3 else name, _layer(shape))
    yield _row("SwiGLU, 4096 x 14336 x 4096", _swiglu(4096, 14336, 4096))
    yield _row("4096 x 4096 x 4096, target sm_80", _layer(SHAPES[0], "sm_80"))


def row_sweep() -> Iterator[dict[str, object]]:
    """Yields the times of the layer for each M in ROW_COUNTS."""
    for m in ROW_COUNTS:
        yield _row(f"{m} x 4096 x 4096", _layer((m, 4096, 4096)))
