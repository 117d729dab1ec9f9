"""opfuse-run --bench: reports each kernel's time against the device's measured peak."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from opfuse.backends.base.plan import Step
from opfuse.program import Program, compile
from opfuse.support.elements import BF16

_STREAM = """
func.func @main(%x: tensor<?xi32>) -> tensor<?xi32> {
  %0 = opf.neg %x : (tensor<?xi32>) -> tensor<?xi32>
  return %0 : tensor<?xi32>
}
"""
_PRODUCT = """
!t = tensor<?x?xbf16>
func.func @main(%x: !t) -> !t {
  %0 = opf.matmul %x, %x : (!t, !t) -> !t
  return %0 : !t
}
"""


@dataclass(frozen=True)
class Peak:
    teraflops: float
    terabytes_per_second: float


@dataclass(frozen=True)
class Timing:
    kernel: str
    lines: Sequence[int]
    microseconds: float
    teraflops: float | None
    terabytes_per_second: float | None
    share_of_peak: float | None  # of compute or of bandwidth, whichever share is larger


@dataclass(frozen=True)
class Report:
    card: str
    target: str
    peak: Peak
    kernels: list[Timing]

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def show(self) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("kernel", "lines"):
            table.add_column(heading, overflow="fold")
        for heading in ("time, us", "TFLOP/s", "TB/s", "of peak"):
            table.add_column(heading, justify="right")
        for each in self.kernels:
            figures = (each.microseconds, each.teraflops, each.terabytes_per_second, each.share_of_peak)
            cells = (
                "" if figure is None else format(figure, form)
                for figure, form in zip(figures, (".1f", ".1f", ".2f", ".0%"), strict=True)
            )
            table.add_row(each.kernel, _ranges(each.lines), *cells)
        table.add_row("total", "", f"{sum(each.microseconds for each in self.kernels):.1f}")
        table.add_row("measured peak", "", "", f"{self.peak.teraflops:.1f}", f"{self.peak.terabytes_per_second:.2f}")
        Console().print(table)


def _ranges(lines: Sequence[int]) -> str:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _rate(amount: int | None, seconds: float) -> float | None:
    return amount / seconds / 1e12 if amount else None


def time_steps(program: Program, arguments: Sequence[Any]) -> list[tuple[Step, float]]:
    return program._executable.time_steps(program._signature.describe(arguments))


def _measure_peak(target: str, side: int, length: int) -> Peak:
    """Returns the rates of two of opfuse's own kernels: a GEMM of random numbers, and a map."""
    operand = np.random.default_rng(0).standard_normal((side, side), np.float32).astype(BF16.dtype)
    ((product, product_seconds),) = time_steps(compile(_PRODUCT, target=target), [operand])
    ((stream, stream_seconds),) = time_steps(compile(_STREAM, target=target), [np.ones(length, np.int32)])
    return Peak(_rate(product.flops, product_seconds) or 0, _rate(stream.bytes, stream_seconds) or 0)


def _timing(step: Step, seconds: float, peak: Peak) -> Timing:
    flops, moved = _rate(step.flops, seconds), _rate(step.bytes, seconds)
    share = max((flops or 0) / peak.teraflops, (moved or 0) / peak.terabytes_per_second)
    return Timing(step.name, step.lines, seconds * 1e6, flops, moved, share or None)


def measure(program: Program, arguments: Sequence[Any]) -> Report:
    timed, peak = time_steps(program, arguments), _measure_peak(program.target, *program._executable.peak_sizes)
    return Report(program._executable.device_name, program.target, peak, [_timing(*each, peak) for each in timed])
