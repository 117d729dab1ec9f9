"""Times cumsum against torch, torch.compile, CUB and "streaming", a kernel that only moves as many bytes."""

import math
import statistics
from collections.abc import Iterator
from functools import cache
from random import Random
from typing import NamedTuple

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

DRAWN = """
!t = tensor<{sizes}{element}>
func.func @main(%x: !t) -> !t {{
  %0 = opf.cumsum %x {{axis = {axis}}} : (!t) -> !t
  return %0 : !t
}}
"""
DRAWN_FUSED = """
!t = tensor<{sizes}{element}>
func.func @main(%x: !t, %y: !t) -> !t {{
  %0 = opf.mul %x, %y : (!t, !t) -> !t
  %1 = opf.cumsum %0 {{axis = {axis}}} : (!t) -> !t
  %2 = opf.sub %1, %x : (!t, !t) -> !t
  return %2 : !t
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
    (20000, 1001, 0, "f32"),
    (40000, 1001, 0, "bf16"),
]
TYPES = {  # each with its tolerance
    "i8": (torch.int8, 0),
    "i32": (torch.int32, 0),
    "i64": (torch.int64, 0),
    "f32": (torch.float32, 2e-5),
    "f16": (torch.float16, 1e-3),
    "bf16": (torch.bfloat16, 1e-2),
}
SMALL = [(1, 2**20, 1, "f32"), (1, 128256, 1, "f32"), (8, 2000, 1, "f32")]
_SHOWN = 12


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


class Draw(NamedTuple):
    shape: tuple[int, ...]
    axis: int
    element: str
    is_fused: bool  # cumsum(x * y) - x

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.shape))} {self.element}, axis {self.axis}{', fused' * self.is_fused}"


def draw(pick: Random) -> Draw:
    """Returns a case whose input has 64 to 256 MB. Half of the sizes are left as they fall, and so are mostly odd."""
    element = pick.choice(["i8", "f16", "bf16", "bf16", "i32", "f32", "f32", "i64"])
    count, rank = 2 ** pick.uniform(26, 28) / TYPES[element][0].itemsize, pick.choice([1, 2, 2, 2, 2, 3, 3, 3, 4])
    cuts = sorted(pick.random() for _ in range(rank - 1))
    sizes = [count ** (end - start) for start, end in zip([0, *cuts], [*cuts, 1], strict=True)]
    steps = [step if size >= step else 1 for size in sizes for step in [pick.choice([1, 1, 8, 64])]]
    shape = [round(size / step) * step for size, step in zip(sizes, steps, strict=True)]
    longest = sizes.index(max(sizes))
    shape[longest] = math.ceil(count * shape[longest] / math.prod(shape) / steps[longest]) * steps[longest]
    return Draw(tuple(shape), pick.randrange(rank), element, pick.random() < 0.25)


@cache
def _program(rank: int, axis: int, element: str, is_fused: bool) -> opfuse.Program:
    text = (DRAWN_FUSED if is_fused else DRAWN).format(sizes="?x" * rank, element=element, axis=axis)
    return opfuse.compile(text, target="sm_90a")


def _check_draw(case: Draw, result: torch.Tensor, x: torch.Tensor, *y: torch.Tensor) -> None:
    """The inputs are small integers, so the sums are exact. torch is quick only at one long scan, so this takes one."""
    terms = (x * y[0] if y else x).movedim(case.axis, -1).to(torch.int32).contiguous()
    sums = terms.view(-1).cumsum(0, dtype=torch.int32).view(terms.shape)
    sums = (sums - (sums[..., :1] - terms[..., :1])).movedim(-1, case.axis)
    check(result.float(), (sums - x if y else sums).to(x.dtype).float(), TYPES[case.element][1])


def draw_times(case: Draw) -> dict[str, float]:
    program, dtype = _program(len(case.shape), *case[1:]), TYPES[case.element][0]
    sets = input_sets(
        lambda: [torch.randint(-1, 2, case.shape, dtype=dtype, device="cuda") for _ in "xy"[: 1 + case.is_fused]]
    )
    _check_draw(case, program(*sets[0]), *sets[0])
    return race({"opfuse": program, "streaming": torch.add if case.is_fused else lambda x: x + 1}, sets, replays=5)


def drawn_rows(seed: int = 0, draws: int = 200) -> Iterator[dict[str, object]]:
    """Yields the geometric means over random shapes, and then the worst cases, from the worst on."""
    pick = Random(seed)
    cases = [(str(case), draw_times(case)) for case in (draw(pick) for _ in range(draws))]
    means = {name: statistics.geometric_mean(times[name] for _, times in cases) for name in cases[0][1]}
    cases.sort(key=lambda each: each[1]["streaming"] / each[1]["opfuse"])
    for name, times in [(f"geometric mean of {draws} draws", means), *cases[:_SHOWN]]:
        yield {"case": name, **times, "speed over streaming": times["streaming"] / times["opfuse"]}
