"""Times a @ w.T + residual beside bare cuBLAS, on sizes drawn at random."""

import math
import random
import statistics
from collections.abc import Iterator

import opfuse
from benchmarks.gemm import bare
from benchmarks.measure import check, input_sets, normal, race

PROGRAM = """
!t = tensor<?x?xbf16>
func.func @main(%a: !t, %w: !t, %residual: !t) -> !t {
  %0 = opf.transpose %w {perm = [1, 0]} : (!t) -> !t
  %1 = opf.matmul %a, %0 : (!t, !t) -> !t
  %2 = opf.add %1, %residual : (!t, !t) -> !t
  return %2 : !t
}
"""

MOST_ROWS = 12_000
WIDTHS = [  # the hidden, feed-forward and projection widths of common models
    *(384, 512, 768, 896, 1024, 1152, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096),
    *(4608, 4864, 5120, 5632, 6144, 7168, 8192, 8960, 9216, 11008, 12288, 13824, 14336, 18944),
]
_SHOWN = 8


def draw(seed: int, count: int) -> list[tuple[int, int, int]]:
    """Returns m, n and k for each case. The logarithm of m is uniform."""
    pick = random.Random(seed)
    return [
        (round(math.exp(pick.uniform(0, math.log(MOST_ROWS)))), pick.choice(WIDTHS), pick.choice(WIDTHS))
        for _ in range(count)
    ]


def times(program: opfuse.Program, m: int, n: int, k: int) -> dict[str, float]:
    sets = input_sets(lambda: (normal(m, k), normal(n, k, scale=k**-0.5), normal(m, n)))
    check(program(*sets[0]).float(), bare(*sets[0]).float() + sets[0][2], 1e-2)
    return race({"opfuse": program, "bare cuBLAS": bare}, sets)


def _row(case: str, taken: dict[str, float]) -> dict[str, object]:
    return {"case": case, **taken, "speed over bare cuBLAS": taken["bare cuBLAS"] / taken["opfuse"]}


def rows(seed: int = 0, draws: int = 200) -> Iterator[dict[str, object]]:
    """Yields the geometric means over all the draws, and then the worst cases, from the worst on."""
    program = opfuse.compile(PROGRAM, target="sm_90a")
    cases = [(" x ".join(map(str, sizes)), times(program, *sizes)) for sizes in draw(seed, draws)]
    means = {name: statistics.geometric_mean(taken[name] for _, taken in cases) for name in cases[0][1]}
    yield _row(f"geometric mean of {draws} draws", means)
    for case, taken in sorted(cases, key=lambda each: each[1]["bare cuBLAS"] / each[1]["opfuse"])[:_SHOWN]:
        yield _row(case, taken)
