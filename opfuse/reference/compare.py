"""Compares results with a reference: integers and non-finite values exactly, and floats by relative error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Block, Operation

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element
from opfuse.support.elements import F16, F64, Array, Kind, element_of

QUANTISING_TOLERANCE = 5e-2  # any earlier rounding may move a value to the next code, so integer codes may be one off


def tolerance_of(program: Operation, tf32: bool = False) -> float:
    """Returns the tolerance of the least precise float type in the program. tf32 has the precision of f16.

    The reference reads the same FP8 codes, so those count only in a program with a product, which may sum them short.
    """
    used, has_product = {F16 if tf32 else F64}, False
    for op in program.walk():
        if _quantises_computed_value(op):
            return QUANTISING_TOLERANCE
        arguments = [argument for region in op.regions for block in region.blocks for argument in block.args]
        used.update(map(element, (*arguments, *op.results)))
        has_product = has_product or isinstance(op, opf.MatmulOp | opf.GroupedMatmulOp | kernel.GemmOp)
    return max(of.tolerance for of in used if has_product or not of.is_fp8)


def _quantises_computed_value(op: Operation) -> bool:
    """Returns whether the op casts a computed float to FP8, or a scaled and rounded one to an 8-bit integer."""
    if not isinstance(op, opf.CastOp) or element(op.result).bits > 8 or element(op.result).kind is Kind.BOOL:
        return False
    names, source = set(), op.x.owner
    while isinstance(source, opf.ElementwiseOp | opf.ViewOp):
        names.add(source.name)
        source = source.operands[0].owner
    if element(op.result).is_fp8:
        is_moved = names <= {"opf.cast", "opf.reshape", "opf.transpose", "opf.slice", "opf.broadcast"}
        return not (is_moved and isinstance(source, Block))
    return "opf.round" in names and not names.isdisjoint(["opf.mul", "opf.div"])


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
        are_codes = tolerance == QUANTISING_TOLERANCE and result.itemsize == 1 and result.dtype != bool
        differs = np.abs(result.astype(np.int16) - reference) > 1 if are_codes else result != reference
        return _first_difference(differs, result, reference)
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
