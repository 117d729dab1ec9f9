"""Looks for performance cliffs: times random operations, sizes, types and layouts beside torch."""

from collections.abc import Iterator

from benchmarks.survey.draws import draw_cases
from benchmarks.versus_torch import SPEED, summary, time_cases


def rows(seed: int = 0, draws: int = 200, with_inductor: bool = True) -> Iterator[dict[str, object]]:
    """Yields the mean and the worst, and then a row for each draw, the slowest first."""
    table = time_cases({str(case): case for case in draw_cases(seed, draws)}, with_inductor)
    yield from summary(table) + sorted(table, key=lambda row: row[SPEED])
