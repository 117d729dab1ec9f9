"""The fuse-routing pass."""

import math
from collections.abc import Sequence

from xdsl.dialects import arith, func
from xdsl.ir import Block, Operation, Region, SSAValue

from opfuse.backends.base.token_rows import own_row, row_shape, viewed_row
from opfuse.backends.base.views import View
from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.loads import Subscript, load_ops, loads_of
from opfuse.dialects.kernel.route import row_bytes
from opfuse.dialects.locations import fused_location
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import element, is_tensor, rank
from opfuse.passes.common.absorb import move_after
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.dimensions import remembering_shapes, trace_sizes
from opfuse.rules.rewrite import Rewrite, is_dead

_MAX_POINTS = 1024  # of one kernel, for one token
_MAX_PICKS = 64  # the same, for the elements that a top-k picks one after another
_MAX_ROW_BYTES = 2816  # of all the kernels' results for one token, so that 32 tokens fit in shared memory
_OWN_TOKEN = Subscript((0,), 0, 0)


def _source(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, opf.ViewOp):
        x = x.owner.x
    return x


def _row(x: SSAValue) -> View | None:
    """Returns a token's row of a kernel's result or of a view of one, if it has such rows."""
    if not isinstance(view := x.owner, opf.ViewOp):
        return own_row(x, 0) if row_shape(x) else None
    row = _row(view.x)
    return row and viewed_row(view, row)


def _is_small(op: Operation, tokens: Dim) -> bool:
    """Whether the op is a kernel that does a little work for each token."""
    if not isinstance(op, kernel.SortOp | kernel.MapOp | kernel.ReduceOp) or not all(map(row_shape, op.results)):
        return False
    shapes = trace_sizes(*op.results)
    first, *rest = shapes[op.x] if isinstance(op, kernel.SortOp) else op.domain(shapes)
    points = math.prod(Size.of(size).constant or math.inf for size in rest)
    if Size.of(first) != Size.of(tokens) or points > _MAX_POINTS:
        return False
    if isinstance(op, kernel.SortOp):
        picks = own_row(op.values, 0)
        is_narrow = element(op.x).bits <= 32 and picks.shape[-1] <= 32
        return 0 < op.axis_of(op.x) == rank(op.x) - 1 and picks.count <= _MAX_PICKS and is_narrow
    inner = op.body.block.ops
    searches = any(isinstance(each, kernel.FoldOp) and each.option("kind") in SEARCHES for each in inner)
    mixes_tokens = isinstance(op, kernel.ReduceOp) and 0 in op.reduced_axes()
    return not (searches or mixes_tokens or any(map(is_tensor, op.body.yielded)))


def _reads_own_row(op: Operation, x: SSAValue) -> bool:
    """Whether the kernel reads, for each token, only that token's row of x."""
    if _row(x) is None or not isinstance(op, kernel.DomainKernel):
        return _row(x) is not None
    held = [argument for value, argument in op.body.inputs() if value is x]
    axes = rank(op.results[0])
    pairs = zip(load_ops(op.body), loads_of(op.body, axes), strict=True)
    are_own = all(load.subscripts[0] == _OWN_TOKEN for each, load in pairs if each.tensor in held)
    return are_own and all(is_tensor(argument) or rank(x) == axes for argument in held)


def _gather_chain(top: Operation, tokens: Dim) -> list[Operation]:
    """Returns the small kernels around the top-k that are joined by their tokens' rows, nearest first."""
    chain = [top] if _is_small(top, tokens) else []
    for member in chain:
        neighbours = [_source(each).owner for each in member.operands]
        values = list[SSAValue](member.results)
        for value in values:
            values += [use.operation.result for use in value.uses if isinstance(use.operation, opf.ViewOp)]
            neighbours += [use.operation for use in value.uses]
        for op in neighbours:
            if isinstance(op, Operation) and op not in chain and _is_small(op, tokens) and _can_join([*chain, op]):
                chain.append(op)
    return chain


def _in_order(chain: Sequence[Operation]) -> list[Operation]:
    return sorted(chain, key=lambda op: sum(other.is_before_in_block(op) for other in chain))


def _dependents(chain: Sequence[Operation]) -> list[Operation]:
    """Returns the other ops, up to the chain's last, that need one of its results."""
    first, *_, last = (*_in_order(chain), _in_order(chain)[-1])
    needed, found, op = set[SSAValue](first.results), [], first
    while op is not last and op.next_op is not None:
        op = op.next_op
        if op in chain or not needed.isdisjoint(op.operands):
            needed.update(op.results)
            found += [] if op in chain else [op]
    return found


def _can_join(chain: Sequence[Operation]) -> bool:
    if row_bytes(chain) > _MAX_ROW_BYTES:
        return False
    later = _dependents(chain)
    return all(
        _reads_own_row(op, x) if _source(x).owner in chain else x.owner not in later
        for op in chain
        for x in op.operands
    )


def _fuse(chain: Sequence[Operation], with_tokens: SSAValue) -> None:
    block, copies, inputs = Block(), dict[SSAValue, SSAValue](), list[SSAValue]()

    def inside(x: SSAValue) -> SSAValue:
        if x not in copies:
            op = x.owner
            if isinstance(op, Operation) and (
                _source(x).owner in chain or (isinstance(op, arith.ConstantOp) and not is_tensor(x))
            ):
                block.add_op(op.clone(copies | {each: inside(each) for each in op.operands}))
                assert block.last_op is not None
                copies.update(zip(op.results, block.last_op.results, strict=True))
            else:
                copies[x] = block.insert_arg(x.type, len(inputs))
                inputs.append(x)
        return copies[x]

    def is_wanted(x: SSAValue) -> bool:
        readers = (use.operation for use in x.uses if use.operation not in chain)
        return any(not isinstance(op, opf.ViewOp) or is_wanted(op.result) for op in readers)

    inside(with_tokens)
    wanted = [each for op in chain for each in op.results if is_wanted(each)]
    block.add_op(kernel.YieldOp.of([inside(each) for each in wanted], []))
    later, rewrite = _dependents(chain), Rewrite(chain[-1])
    route = rewrite.insert(
        kernel.RouteOp.of(inputs, [each.type for each in wanted], Region(block)), fused_location(chain)
    )
    move_after(route, later)
    for old, new in zip(wanted, route.results, strict=True):
        rewrite.redirect(old, new)
    for op in reversed(chain):
        if is_dead(op):
            rewrite.erase(op)


class FuseRouting(FunctionPass):
    """Joins the top-k before a kernel.counting_sort, and the small kernels around it, in a kernel.route."""

    name = "fuse-routing"

    def run(self, function: func.FuncOp) -> None:
        sorts = [op for op in function.body.block.ops if isinstance(op, kernel.CountingSortOp)]
        with remembering_shapes():
            for sort in sorts:
                self._fuse_before(sort)

    @staticmethod
    def _fuse_before(sort: kernel.CountingSortOp) -> None:
        ids = _source(sort.ids)
        if not isinstance(ids.owner, kernel.KernelOp) or not row_shape(ids):
            return
        tokens = trace_sizes(ids)[ids][0]
        chain = _in_order(_gather_chain(ids.owner, tokens))
        outer = (x for op in chain for x in op.operands if is_tensor(x) and rank(x) and _source(x).owner not in chain)
        with_tokens = next((x for x in outer if Size.of(trace_sizes(x)[x][0]) == Size.of(tokens)), None)
        if with_tokens is not None:
            _fuse(chain, with_tokens)
            _move_up(sort)


def _move_up(sort: kernel.CountingSortOp) -> None:
    """Puts the sort, and the views that lead to it, right after its kernel.route, which may then share its launch."""
    ops, x = list[Operation]([sort]), sort.ids
    while isinstance(x.owner, opf.ViewOp) and len(x.owner.operands) == 1:
        ops, x = [x.owner, *ops], x.owner.x
    if isinstance(x.owner, kernel.RouteOp):
        move_after(x.owner, ops)
