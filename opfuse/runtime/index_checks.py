"""`checked=True`: the program also returns its index operands, and the host checks them after each call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.locations import error_at, location
from opfuse.dialects.opf.movement import IndexedOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim
from opfuse.rules.rewrite import Rewrite
from opfuse.runtime.arrays import to_host
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

Check = Callable[..., Iterator[str]]  # it yields a message for each fault


def _faults(name: str, values: Array, is_bad: Array, wanted: str) -> Iterator[str]:
    for at in np.argwhere(is_bad)[:1]:
        yield f"expected {name}{at.tolist() if len(at) else ''} to be {wanted}, got {values[tuple(at)]}"


def _in_range(name: str, least: int, values: Array, end: int) -> Iterator[str]:
    return _faults(name, values, (values < least) | (values >= end), f"from {least} to {end - 1}")


def _distinct(indices: Array) -> Iterator[str]:
    is_repeat = np.ones(indices.shape, bool)
    is_repeat[np.unique(indices, return_index=True)[1]] = False
    return _faults("indices", indices, is_repeat & (indices != -1), "unlike the earlier ones")


def _starts(name: str, starts: Array, rows: int) -> Iterator[str]:
    yield from _in_range(name, 0, starts, rows + 1)
    yield from _faults(name, starts, np.diff(starts, prepend=0) < 0, "at least the one before it")


def _pages(table: Array, lengths: Array, pages: int, page_size: int) -> Iterator[str]:
    yield from _in_range("kv_lens", 0, lengths, table.shape[1] * page_size + 1)
    is_used = np.arange(table.shape[1]) * page_size < lengths[:, None]
    yield from _faults("page_table", table, is_used & ((table < 0) | (table >= pages)), f"from 0 to {pages - 1}")


def _parents(parents: Array, starts: Array) -> Iterator[str]:
    rows = np.arange(len(parents))
    own = rows - starts[np.searchsorted(starts, rows, "right") - 1]
    is_bad = (rows >= starts[0]) & (rows < starts[-1]) & ((parents < -1) | (parents >= own))
    return _faults("parents", parents, is_bad, "-1 or an earlier query of its sequence")


def _checks_for(op: Operation, shapes: Shapes) -> Iterator[tuple[Check, Sequence[SSAValue | Dim]]]:
    """Yields each check of the op, with the values and sizes that it takes."""
    if isinstance(op, IndexedOp):
        may_skip = isinstance(op, opf.PutOp | opf.ScatterReduction)
        yield partial(_in_range, "indices", -may_skip), [op.indices, shapes[op.x][op.axis_of(op.x)]]
        if isinstance(op, opf.PutOp):
            yield _distinct, [op.indices]
    elif isinstance(op, opf.GroupedMatmulOp):
        yield partial(_starts, "offsets"), [op.offsets, shapes[op.a][0]]
    elif isinstance(op, opf.Attention) and "q_starts" in (extras := op.extras()):
        q, k = (shapes[operand] for operand in op.operands[:2])
        yield partial(_starts, "q_starts"), [extras["q_starts"], q[0]]
        if "k_starts" in extras:
            yield partial(_starts, "k_starts"), [extras["k_starts"], k[0]]
        else:
            yield _pages, [extras["page_table"], extras["kv_lens"], *k[:2]]
        if "parents" in extras:
            yield _parents, [extras["parents"], extras["q_starts"]]
    elif isinstance(op, kernel.RegionKernel | launch.RunOp):
        raise error_at(op, "cannot be checked: checked=True needs the program before it is fused")


class IndexChecks:
    def __init__(self, function: func.FuncOp) -> None:
        """Adds what the checks need to the function's results."""
        terminator, shapes = function.get_return_op(), Shapes.of_function(function)
        assert terminator is not None
        index, results = Rewrite(terminator).index, list(terminator.operands)
        self._checks = []
        for op in list(function.body.block.ops):
            for check, needed in _checks_for(op, shapes):
                self._checks.append((check, slice(len(results), len(results) + len(needed)), op.name, location(op)))
                results += [each if isinstance(each, SSAValue) else index(each) for each in needed]
        terminator.operands = results
        function.update_function_type()

    def apply(self, results: Sequence[Any]) -> None:
        """Raises an error at the first op whose index operands are malformed."""
        for check, needed, name, place in self._checks:
            operands = (each if isinstance(each, int) else to_host(each).astype(np.int64) for each in results[needed])
            for fault in check(*operands):
                raise OpfuseError(f"'{name}' {fault}", place)
