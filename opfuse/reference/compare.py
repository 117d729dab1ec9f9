"""Compares results with a reference: integers and non-finite values exactly, and floats by relative error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation

from opfuse.dialects.values import element
from opfuse.support.elements import F16, F64, Array, Kind, element_of


def tolerance_of(program: Operation, tf32: bool = False) -> float:
    """Returns the tolerance of the least precise float type in the program. tf32 has the precision of f16."""
    bound = (F16 if tf32 else F64).tolerance
    for op in program.walk():
        arguments = [argument for region in op.regions for block in region.blocks for argument in block.args]
        bound = max([bound, *(element(value).tolerance for value in (*arguments, *op.results))])
    return bound


@dataclass(frozen=True)
class Comparison:
    error: float  # the largest |out - ref| / |ref|
    mismatch: str | None = None  # what differs, if the results are not equal


def compare(results: Sequence[Array], references: Sequence[Array], tolerance: float) -> Comparison:
    worst = 0.0
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        one = _compare_one(np.asarray(result), np.asarray(reference), tolerance)
        if one.mismatch:
            return Comparison(one.error, f"result {index} {one.mismatch}")
        worst = max(worst, one.error)
    return Comparison(worst)


def _compare_one(result: Array, reference: Array, tolerance: float) -> Comparison:
    if result.shape != reference.shape:
        return Comparison(np.inf, f"has shape {list(result.shape)}, expected {list(reference.shape)}")
    if element_of(result).kind is not Kind.FLOAT:
        return _first_difference(result != reference, result, reference)
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(result) & np.isfinite(reference)
    agree = (result == reference) | (np.isnan(result) & np.isnan(reference))
    if not (finite | agree).all():
        return _first_difference(~(finite | agree), result, reference)
    if agree.all():
        return Comparison(0.0)
    result, reference = result[finite], reference[finite]
    scale = max(np.abs(result).max(), np.abs(reference).max())  # keeps the squares from overflowing or underflowing
    with np.errstate(divide="ignore"):
        error = float(np.linalg.norm(result / scale - reference / scale) / np.linalg.norm(reference / scale))
    return Comparison(error, None if error <= tolerance else f"has relative error {error:.2g}, over {tolerance:g}")


def _first_difference(differs: Array, result: Array, reference: Array) -> Comparison:
    if not differs.any():
        return Comparison(0.0)
    at = np.unravel_index(np.argmax(differs), differs.shape)
    return Comparison(np.inf, f"is {result[at]} at {list(map(int, at))}, expected {reference[at]}")
