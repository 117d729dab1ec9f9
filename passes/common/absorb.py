"""Moves an elementwise op into the region of a kernel that feeds it: the step that all fusion repeats."""

from collections.abc import Callable, Sequence

from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opfuse.dialects import kernel
from opfuse.dialects.values import element
from opfuse.passes.common.region_builder import Body
from opfuse.rules.rewrite import Rewrite, is_dead
from opfuse.rules.vocabulary import builder, predicate

# Past these, a kernel would run out of registers or parameters, or take long to compile.
MAX_INPUTS = 12
MAX_RESULTS = 4
MAX_REGION_OPS = 96


def kernel_of(value: SSAValue) -> kernel.RegionKernel:
    assert isinstance(value.owner, kernel.RegionKernel), "expected the result of a kernel with a region"
    return value.owner


def is_read_elsewhere(result: SSAValue, user: Operation) -> bool:
    return any(use.operation is not user for use in result.uses)


def dependents_between(producer: Operation, user: Operation) -> list[Operation]:
    """The ops between the two that need the producer, directly or not."""
    if not any(is_read_elsewhere(result, user) for result in producer.results):
        return []  # the usual case, and no walk: this keeps fusion linear
    needed, dependents = set(producer.results), []
    op = producer.next_op
    while op is not None and op is not user:
        if not needed.isdisjoint(op.operands):
            needed.update(op.results)
            dependents.append(op)
        op = op.next_op
    return dependents


def move_after(anchor: Operation, ops: Sequence[Operation]) -> None:
    for op in reversed(ops):
        op.detach()
        Rewriter.insert_op(op, InsertPoint.after(anchor))


@predicate
def only_user(out: OpResult, y: SSAValue) -> bool:
    """Whether nothing but `out` reads y."""
    return not is_read_elsewhere(y, out.op)


@predicate
def is_scattered(y: OpResult) -> bool:
    """Whether y's kernel stores at computed places, and so has no element of its results at the point."""
    return any(kernel_of(y).scatter_target(index) is not None for index in range(len(y.op.results)))


@predicate
def waits_for(out: OpResult, y: SSAValue) -> bool:
    """Whether another operand of `out` needs y's kernel to finish first."""
    dependents = dependents_between(kernel_of(y), out.op)
    return any(operand.owner in dependents for operand in out.op.operands)


@predicate
def has_room(out: OpResult, y: SSAValue) -> bool:
    """Whether y's kernel can take `out` and stay within the limits."""
    op = kernel_of(y)
    results = 1 + sum(is_read_elsewhere(result, out.op) for result in op.results)
    inputs = {value for value, _ in op.inputs()} | set(out.op.operands) - set(op.results)
    is_open = not isinstance(op, kernel.GemmOp) or op.is_open()
    return is_open and results <= MAX_RESULTS and len(inputs) <= MAX_INPUTS and len(op.block.ops) < MAX_REGION_OPS


def inline_elementwise(body: Body, op: Operation, known: dict[SSAValue, SSAValue]) -> SSAValue:
    """The op on scalars. `known` holds the operands that the region already has."""
    operands = [known[operand] if operand in known else body.read(operand) for operand in op.operands]
    scalar = element(op.results[0]).type
    return body.add(op.create(operands=operands, result_types=[scalar], properties=op.properties))


def rebuild(
    rewrite: Rewrite,
    op: kernel.RegionKernel,
    keep: Sequence[OpResult],
    compute: Callable[[Body, dict[SSAValue, SSAValue]], SSAValue] | None = None,
) -> kernel.RegionKernel:
    """A kernel with op's region, whose results are those to `keep`, then the root's.

    `compute` makes the latter, given each of op's results at the point.
    """
    at_point: dict[SSAValue, SSAValue] = dict(zip(op.results, op.yielded, strict=True))
    domain = op.domain(rewrite.shapes) if isinstance(op, kernel.FreeDomainKernel) else None
    body = Body.reopened(rewrite, op)
    yielded = [at_point[result] for result in keep]
    types: list[Attribute] = [result.type for result in keep]
    if compute is not None:
        yielded.append(compute(body, at_point))
        types.append(rewrite.root.results[0].type)
    rebuilt = body.finish(
        type(op), yielded, types, domain, op.operands[: op.own_operands], op.location, **op.properties
    )
    for old, new in zip(keep, rebuilt.results, strict=False):
        rewrite.redirect(old, new)
    if is_dead(op):  # or else it goes with the absorbed op, its last reader
        rewrite.erase(op)
    return rebuilt


def _grow_in_place(rewrite: Rewrite, op: kernel.RegionKernel, out: OpResult) -> SSAValue:
    """The usual case, in which the results stay as they are, and the op need not be made anew."""
    (result,), terminator = op.results, op.block.last_op
    assert terminator is not None
    body = Body.reopened(rewrite, op)
    terminator.operands = [inline_elementwise(body, out.op, {result: terminator.operands[0]})]
    op.operands = [*op.operands[: op.own_operands], *body.inputs]
    op.detach()
    Rewriter.insert_op(op, InsertPoint.before(out.op))
    result.name_hint = out.name_hint
    return result


@builder
def absorb(rewrite: Rewrite, out: OpResult, into: SSAValue) -> SSAValue:
    """The kernel moves down to `out`, where all the operands exist; its earlier readers move below it."""
    op = kernel_of(into)
    if len(op.results) == 1 and into.type == out.type and only_user(out, into) and not op.sizes():
        return _grow_in_place(rewrite, op, out)
    dependents = dependents_between(op, out.op)
    keep = [result for result in op.results if is_read_elsewhere(result, out.op)]
    grown = rebuild(rewrite, op, keep, lambda body, at_point: inline_elementwise(body, out.op, at_point))
    move_after(grown, dependents)
    return grown.results[-1]
