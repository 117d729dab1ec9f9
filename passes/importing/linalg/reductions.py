"""Reduces a loop body's values over some of the loops. A sum of products becomes a matmul."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, splat, tensor_type
from opfuse.passes.importing.linalg.access import in_loop_order, recomputed_with_axes
from opfuse.passes.importing.linalg.arithmetic import is_nan
from opfuse.passes.importing.linalg.context import Labels, Scope
from opfuse.support.elements import I1, Element, Kind

# The `arith` ops that may combine the elements of a reduction, with opf's name for that reduction.
KINDS = {
    **dict.fromkeys(["addf", "addi"], "sum"),
    **dict.fromkeys(["mulf", "muli"], "prod"),
    **dict.fromkeys(["maximumf", "maxnumf", "maxsi", "ori"], "max"),
    **dict.fromkeys(["minimumf", "minnumf", "minsi", "andi"], "min"),
}


def is_identity(x: SSAValue, kind: str) -> bool:
    of = element(x)
    lowest, highest = (0, 1) if of is I1 else (-(2 ** (of.bits - 1)), 2 ** (of.bits - 1) - 1)
    if of.kind is Kind.FLOAT:
        lowest, highest = -math.inf, math.inf
    return splat(x) == {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]


def over_loops(scope: Scope, kind: str, x: SSAValue, loops: Sequence[int], to: Element | None = None) -> SSAValue:
    """Returns one `opf.reduce` of x over the loops. `to` is the element type of a position."""
    labels = scope.loops_of(x)
    if not set(loops) <= set(labels):  # a value that does not depend on a loop still counts at each step
        x = scope.ops.spread(x, [size if e in (*labels, *loops) else 1 for e, size in enumerate(scope.extents)])
    axes = [loop - len(scope.extents) + rank(x) for loop in loops]
    reduced = scope.ops("reduce", x, kind=kind, axes=axes, keepdims=True)
    return reduced if to is None else scope.ops.tensor(reduced, to)


def reduced(
    scope: Scope, combiner: str, init: SSAValue, x: SSAValue, loops: Sequence[int], is_matmul: bool
) -> SSAValue:
    """Returns what `init` must be combined with once, in place of x at every step of the loops."""
    ops, kind = scope.ops, KINDS[combiner]
    if not loops:
        return x
    if not combiner.endswith("numf"):
        return (_product(scope, x, loops, is_matmul) if kind == "sum" else None) or over_loops(scope, kind, x, loops)
    is_number = ops("not", is_nan(ops, x))  # the others are skipped
    total = over_loops(scope, kind, ops("select", is_number, x, -math.inf if kind == "max" else math.inf), loops)
    if (start := splat(init)) is None or math.isnan(start):
        return ops("select", over_loops(scope, "max", is_number, loops), total, math.nan)
    return total


def _narrowed(a: SSAValue, b: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Returns the factors before they were widened, if both were, since a matmul widens them itself."""
    if isinstance(a.owner, opf.CastOp) and isinstance(b.owner, opf.CastOp):
        of, wide = element(a.owner.x), element(a)
        if element(b.owner.x) is of and of.kind is wide.kind and of.bits < wide.bits and rank(a) and rank(b):
            return a.owner.x, b.owner.x
    return a, b


def _product(scope: Scope, x: SSAValue, loops: Sequence[int], is_matmul: bool) -> SSAValue | None:
    """Returns the sum of x over the loops as a matmul, or None if x is not a product that one would speed up.

    `is_matmul` says that the program wrote one, which it then stays even with a single row, as in decoding.
    """
    if not isinstance(x.owner, opf.TABLE_OPS["mul"]):
        return None
    a, b = _narrowed(*x.owner.operands)
    of_a, of_b = scope.loops_of(a), scope.loops_of(b)
    batch = [loop for loop in of_a if loop in of_b and loop not in loops]
    rows, columns = [e for e in of_a if e not in of_b], [e for e in of_b if e not in of_a]
    reuses_operands = (rows and columns) or ((rows or columns) and (is_matmul or not batch))
    if not set(loops) <= set(of_a) & set(of_b) or not reuses_operands:
        return None
    if rows and columns and columns[0] < rows[0]:
        a, b, rows, columns = b, a, columns, rows

    def matrix(factor: SSAValue, *groups: Sequence[int]) -> SSAValue:
        """Returns the factor with one axis for each group of loops."""
        order: Labels = [loop for group in groups for loop in group]
        factor = recomputed_with_axes(scope, factor, order)
        return scope.ops.shaped(factor, [math.prod(scope.extents[loop] for loop in group) for group in groups])

    outer = [[loop] for loop in batch]
    left = matrix(a, *outer, rows, loops) if batch or not rows else matrix(a, *([loop] for loop in rows), loops)
    right = matrix(b, *outer, loops, columns)
    product = scope.ops("matmul", left, right)
    if element(product) is not element(x):
        product = scope.ops("matmul", left, right, type=tensor_type(scope.ops.shape(product), element(x)))
    labels: Labels = [*batch, *rows, *columns]
    product = scope.ops.shaped(product, [scope.extents[loop] for loop in (*batch, *rows, *columns)])
    return in_loop_order(scope, product, labels)
