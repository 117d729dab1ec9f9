"""Times cumsum against torch, torch.compile, CUB and "streaming", a kernel that only moves as many bytes."""

from collections.abc import Iterator

import torch

import opfuse
from benchmarks import cub
from benchmarks.measure import check, input_sets, normal, race

CUMSUM = """
func.func @main(%x: tensor<?x?x{0}>) -> tensor<?x?x{0}> {{
  %0 = opf.cumsum %x {{axis = {1}}} : (tensor<?x?x{0}>) -> tensor<?x?x{0}>
  return %0 : tensor<?x?x{0}>
}}
"""

LARGE = [  # rows, columns, the axis to scan, the element type
    (1, 2**28, 1, "i32"),
    (1, 2**28, 1, "f32"),
    (8, 2**22, 1, "f32"),
    (4096, 4096, 1, "f32"),
    (2**20, 64, 1, "f32"),
    (16384, 4096, 0, "f32"),
    (64, 128256, 1, "f32"),
    (2**20, 64, 0, "f32"),
    (524288, 160, 0, "f32"),
    (3, 30000001, 1, "f32"),
    (1, 2**26, 1, "bf16"),
    (524288, 64, 0, "bf16"),
]
TYPES = {  # each with its tolerance
    "i32": (torch.int32, 0),
    "f32": (torch.float32, 2e-5),
    "bf16": (torch.bfloat16, 1e-2),
}
SMALL = [(1, 2**20, 1, "f32"), (1, 128256, 1, "f32"), (8, 2000, 1, "f32")]


def _times(rows: int, length: int, axis: int, element: str, is_small: bool) -> dict[str, float]:
    dtype, tolerance = TYPES[element]
    program = opfuse.compile(CUMSUM.format(element, axis), target="sm_90a")
    sets = input_sets(lambda: [normal(rows, length, scale=3, dtype=dtype)])
    check(
        program(*sets[0]),
        sets[0][0].movedim(axis, 1).contiguous().cumsum(1, dtype=torch.float64).movedim(1, axis),
        tolerance,
    )
    contenders = {"opfuse": program, "torch": lambda x: x.cumsum(axis, dtype=dtype)}
    if axis == 0 and rows > 2**16:  # torch scans each column with one thread, which takes too long here
        del contenders["torch"]
    if is_small:
        contenders["torch.compile"] = torch.compile(contenders["torch"], dynamic=False)
    else:
        contenders["streaming"] = lambda x: x + 1
    if rows == 1 and dtype.itemsize == 4:
        contenders["CUB"] = cub.cumsum
    return race(contenders, sets)


def _row(case: tuple[int, int, int, str], times: dict[str, float], *columns: str) -> dict[str, object]:
    name = f"{case[0]} x {case[1]} {case[3]}{', axis 0' * (case[2] == 0)}"
    return {"case": name, **{column: times.get(column, "") for column in ("opfuse", "torch", "CUB", *columns)}}


def large_rows() -> Iterator[dict[str, object]]:
    for case in LARGE:
        times = _times(*case, is_small=False)
        yield _row(case, times, "streaming") | {"speed over streaming": times["streaming"] / times["opfuse"]}


def small_rows() -> Iterator[dict[str, object]]:
    for case in SMALL:
        times = _times(*case, is_small=True)
        best = min(time for name, time in times.items() if name != "opfuse")
        yield _row(case, times, "torch.compile") | {"speed over the best peer": best / times["opfuse"]}
