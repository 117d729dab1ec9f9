"""Finds the i64 values of a region that 32 bits can hold.

Coordinates are i64 in the IR, which is slow on a GPU, and which an adapter may lack. Those that this finds get the type
INDEX, which a call makes i32 if all of its sizes and `index` operands are small enough, and otherwise i64.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.values import element, is_index, is_tensor, splat
from opfuse.support.elements import I64, Kind

_SIZE_BITS = (28, 24, 20, 15)  # the first leaves room for a few sums, and the others for products
_CONDITION = "// Indices are narrow only if sizes fit in "
_LIMIT = 1 << 31

# A bound on the magnitude of each op's result, from those of its operands.
_BOUNDS: dict[str, Callable[[Sequence[float]], float]] = {
    **dict.fromkeys(["add", "sub"], sum),
    **dict.fromkeys(["neg", "abs", "div", "rem", "min", "max", "select"], max),
    **dict.fromkeys(["and", "or", "xor"], lambda bounds: 2 * max(bounds)),
    "mul": math.prod,
}


def _bound(value: SSAValue, known: dict[SSAValue, float], largest: int) -> float:
    op = value.owner
    is_position = isinstance(op, kernel.FoldOp) and op.option("kind") in SEARCHES
    if is_index(value) or is_position or isinstance(op, kernel.IndexOp):
        return largest
    if (number := splat(value)) is not None:
        return abs(number)
    if isinstance(op, opf.CastOp) and element(op.x).kind is not Kind.FLOAT:
        return known.get(op.x, min(1 << (element(op.x).bits - element(op.x).signed), _LIMIT - 1))
    if isinstance(op, opf.TableOp) and op.ROW.name in ("div", "rem") and (divisor := splat(op.operands[1]) or 0) > 0:
        if max(known[op.operands[0]], divisor) < _LIMIT:
            return known[op.operands[0]] // divisor + 1 if op.ROW.name == "div" else divisor
        return math.inf
    if isinstance(op, opf.TableOp) and op.ROW.name in _BOUNDS:
        bounds = [known[each] for each in op.operands if each in known]
        # The least i32 has the bound _LIMIT - 1 too, and its negation does not fit.
        return _BOUNDS[op.ROW.name](bounds) + 1 if max(bounds) < _LIMIT else math.inf
    return math.inf


def _fitting(values: Sequence[SSAValue], largest: int) -> set[SSAValue]:
    known: dict[SSAValue, float] = {}
    for value in values:
        if not is_tensor(value) and (is_index(value) or element(value) is I64):
            known[value] = _bound(value, known, largest)
    return {value for value, bound in known.items() if bound < _LIMIT}


def index_values(values: Sequence[SSAValue]) -> tuple[set[SSAValue], list[str]]:
    """Returns those of the values that may have the type INDEX, and any comment that `index_type` must find.

    Operands must come before the ops that read them.
    """
    fitting = {bits: _fitting(values, 1 << bits) for bits in _SIZE_BITS}
    bits = max(fitting, key=lambda bits: (len(fitting[bits]), bits))
    return fitting[bits], [f"{_CONDITION}{bits} bits"] * (bits != _SIZE_BITS[0])


def index_type(source: str, numbers: Iterable[int]) -> dict[str, str]:
    """Returns the linker's constant INDEX for a call with these sizes and `index` operands, if the source uses it."""
    bits = min([_SIZE_BITS[0], *map(int, re.findall(rf"{_CONDITION}(\d+)", source))])
    return {"INDEX": "i32" if max(map(abs, numbers)) < 1 << bits else "i64"} if "INDEX" in source else {}


def index_words(operands: Mapping[str, int]) -> dict[str, int]:
    """Returns the fields of `p` that hold these `index` operands."""
    return {f"{name}_{half}": x >> shift for name, x in operands.items() for half, shift in (("low", 0), ("high", 32))}
