"""Times `a @ b` in true f32, in f64, and in batches of tiny matrices, beside cuBLAS through torch.

Errors are against the product in f64, for normal inputs.
"""

from collections.abc import Iterator

import torch

import opfuse
from benchmarks.measure import Inputs, check, input_sets, race

PROGRAM = """
!t = tensor<{batch}?x?x{element}>
func.func @main(%a: !t, %b: !t) -> !t {{
  %0 = opf.matmul %a, %b : (!t, !t) -> !t
  return %0 : !t
}}
"""

DTYPES = {"bf16": (torch.bfloat16, 2e-2), "f32": (torch.float32, 2e-5), "f64": (torch.float64, 1e-12)}
# The element, whether B is transposed as a linear layer's weights are, and m, n, k and optionally a batch size.
CASES: list[tuple[str, bool, tuple[int, ...]]] = [
    ("f32", True, (4096, 4096, 4096)),
    ("f32", False, (1023, 1025, 1027)),
    ("f32", True, (512, 512, 512)),
    ("f32", True, (128, 768, 3072)),
    ("f32", True, (128, 4096, 4096)),
    ("f32", True, (16, 4096, 4096)),
    ("f32", True, (1, 4096, 4096)),
    ("f32", False, (1, 4096, 4096)),
    ("f32", False, (1, 4097, 4099)),
    ("f32", False, (8, 8, 1 << 20)),
    ("f32", False, (4096, 4096, 8)),
    ("f64", False, (2048, 2048, 2048)),
    ("f64", True, (1, 4096, 4096)),
    ("f32", False, (4, 4, 4, 1 << 18)),
    ("f32", False, (32, 32, 32, 8192)),
    ("bf16", False, (16, 16, 16, 32768)),
    ("bf16", False, (32, 32, 32, 8192)),
    ("bf16", False, (49, 49, 49, 4096)),
]


def _error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def _row(element: str, is_transposed: bool, shape: tuple[int, ...]) -> dict[str, object]:
    (dtype, tolerance), (m, n, k, *batch) = DTYPES[element], shape

    def inputs() -> Inputs:
        a, b = (torch.randn(*batch, rows, k, dtype=dtype, device="cuda") for rows in (m, n))
        return a, b.mT if is_transposed else b.mT.contiguous()

    program, sets = opfuse.compile(PROGRAM.format(batch="?x" * len(batch), element=element)), input_sets(inputs)
    a, b = sets[0]
    result, exact = program(a, b), a.double() @ b.double()
    check(result, exact, tolerance)
    times, sizes = race({"opfuse": program, "cuBLAS": torch.matmul}, sets), f"{m} x {n} x {k}"
    return {
        "case": f"{f'{batch[0]} x ({sizes})' if batch else sizes} {element}{', B transposed' * is_transposed}",
        **times,
        "speed over cuBLAS": times["cuBLAS"] / times["opfuse"],
        "error over cuBLAS's": _error(result, exact) / _error(a @ b, exact) if element == "f32" else "",
    }


def rows() -> Iterator[dict[str, object]]:
    yield from (_row(*case) for case in CASES)
