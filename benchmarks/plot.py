"""Plots the times of the suites gemm-rows and int4-rows against M, the number of rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.gemm import ROW_COUNTS

_LINES = {
    "torch, whole job": ("cuBLASLt with bias and GELU, then an add", "#999999"),
    "bare cuBLAS": ("cuBLAS, the bare product", "#d9822b"),
    "opfuse": ("opfuse, the whole job", "#1f5fbf"),
}


def plot_rows(rows: Sequence[Mapping[str, object]], card: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, (label, color) in _LINES.items():
        axes.plot(ROW_COUNTS, [row[column] for row in rows], "o-", label=label, color=color, markersize=4)
    ticks = [count for count in ROW_COUNTS if count.bit_count() == 1]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel="M", ylabel="microseconds", ylim=(0, None), title=f"M x 4096 x 4096 in bf16, {card}")
    _save(figure, path)


def plot_int4_rows(rows: Sequence[Mapping[str, Any]], card: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, counts = figure.subplots(), [row["M"] for row in rows]
    for name, color in (("bf16 cuBLAS", "#999999"), ("Humming", "#d9822b"), ("opfuse", "#1f5fbf")):
        if all(row[name] for row in rows):
            axes.plot(counts, [row[name] for row in rows], "o-", label=name, color=color, markersize=4)
    ticks, times = [count for count in counts if count.bit_count() == 1], [10, 20, 50, 100, 200, 500]
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set_yticks(times, list(map(str, times)))
    axes.set(xlabel="M", ylabel="microseconds", title=f"M x 14336 x 4096 with int4 weights, {card}")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    (axes,) = figure.axes
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opfuse"}):
        figure.savefig(path, metadata={"Date": None})
