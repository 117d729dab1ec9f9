"""cumsum along the last axis, against torch (CUB, for one row) and a kernel that only streams the same bytes."""

from collections.abc import Iterator

import torch

import opfuse
from benchmarks.measure import check, input_sets, normal, race

CUMSUM = """
func.func @main(%x: tensor<?x?x{0}>) -> tensor<?x?x{0}> {{
  %0 = opf.cumsum %x {{axis = -1}} : (tensor<?x?x{0}>) -> tensor<?x?x{0}>
  return %0 : tensor<?x?x{0}>
}}
"""

CASES = [
    (1, 2**28, "i32"),
    (1, 2**28, "f32"),
    (8, 2**22, "f32"),
    (4096, 4096, "f32"),
    (2**20, 64, "f32"),
    (64, 128256, "f32"),
]


def _case(rows: int, length: int, element: str) -> dict[str, object]:
    dtype = torch.int32 if element == "i32" else torch.float32
    program = opfuse.compile(CUMSUM.format(element), target="sm_90a")
    sets = input_sets(lambda: [normal(rows, length, scale=3, dtype=dtype)])
    check(
        program(*sets[0]),
        sets[0][0].squeeze(0).cumsum(-1, dtype=torch.float64),
        0 if element == "i32" else 2e-5,
    )
    peers = {"torch": lambda x: x.squeeze(0).cumsum(-1, dtype=dtype), "streaming": lambda x: x + 1}
    times = race({"opfuse": program, **peers}, sets)
    return {
        "case": f"{rows} x {length} {element}",
        **times,
        "speed over streaming": times["streaming"] / times["opfuse"],
    }


def rows() -> Iterator[dict[str, object]]:
    yield from (_case(*case) for case in CASES)
