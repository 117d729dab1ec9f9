"""Moves an elementwise op into the region of a kernel that feeds it: the step that all fusion repeats."""

from collections.abc import Callable, Sequence

from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opfuse.dialects import kernel
from opfuse.dialects.values import element, is_tensor
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite, is_dead
from opfuse.rules.vocabulary import builder, predicate
from opfuse.text.foreign import is_opaque

# Past these, a kernel would run out of registers or parameters, or take long to compile.
MAX_INPUTS = 12
MAX_RESULTS = 4
MAX_REGION_OPS = 96

Compute = Callable[[RegionBuilder, dict[SSAValue, SSAValue]], SSAValue]


def kernel_of(value: SSAValue) -> kernel.RegionKernel:
    assert isinstance(value.owner, kernel.RegionKernel), "expected the result of a kernel with a region"
    return value.owner


def is_read_elsewhere(result: SSAValue, user: Operation) -> bool:
    return any(use.operation is not user for use in result.uses)


def dependents_between(producer: Operation, user: Operation) -> list[Operation]:
    """Returns the ops between the two that depend on the producer, directly or not.

    No op may move past one of an unknown dialect, so if such an op is among them, so are all that follow it.
    """
    if not any(is_read_elsewhere(result, user) for result in producer.results):
        return []  # the usual case, and no walk: this keeps fusion linear
    needed, dependents, is_blocked = set(producer.results), [], False
    op = producer.next_op
    while op is not None and op is not user:
        if is_opaque(op) and not is_blocked:
            is_blocked = any(not needed.isdisjoint(inner.operands) for inner in op.walk())
        if is_blocked or not needed.isdisjoint(op.operands):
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
    return any(map(is_tensor, kernel_of(y).body.yielded))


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
    inputs = {value for value, _ in op.body.inputs()} | set(out.op.operands) - set(op.results)
    is_open = not isinstance(op, kernel.GemmOp) or op.is_open()
    return is_open and results <= MAX_RESULTS and len(inputs) <= MAX_INPUTS and len(op.body.block.ops) < MAX_REGION_OPS


def inline_elementwise(body: RegionBuilder, op: Operation, known: dict[SSAValue, SSAValue]) -> SSAValue:
    """Adds a scalar copy of an elementwise op to a region. `known` maps operands that the region already computes."""
    operands = [known[operand] if operand in known else body.read(operand) for operand in op.operands]
    scalar = element(op.results[0]).type
    return body.add(op.create(operands=operands, result_types=[scalar], properties=op.properties))


def extend_region(rewrite: Rewrite, region: kernel.FusedRegion, op: Operation, value: SSAValue) -> None:
    """Makes a region that yields one scalar apply an elementwise op to it. `value` is that scalar among op's operands.

    The op's other operands become inputs of the region, so they must be defined before the kernel.
    """
    body = RegionBuilder(rewrite, region)
    body.update([inline_elementwise(body, op, {value: region.yielded[0]})])


def rebuild(
    rewrite: Rewrite, op: kernel.RegionKernel, keep: Sequence[OpResult], compute: Compute | None = None
) -> kernel.RegionKernel:
    """Replaces a kernel by one with other results: those to `keep`, and then one for the root of the rewrite.

    `compute` adds the work for the latter to the body. It gets the scalar that each of op's results has at the point.
    """
    at_point: dict[SSAValue, SSAValue] = dict(zip(op.results, op.body.yielded, strict=True))
    domain = op.domain(rewrite.shapes) if isinstance(op, kernel.DomainKernel) else None
    body = RegionBuilder(rewrite, op.body)
    yielded = [at_point[result] for result in keep]
    types: list[Attribute] = [result.type for result in keep]
    if compute is not None:
        yielded.append(compute(body, at_point))
        types.append(rewrite.root.results[0].type)
    rebuilt = body.finish(type(op), yielded, types, domain, (), op.location, **op.properties)
    for old, new in zip(keep, rebuilt.results, strict=False):
        rewrite.redirect(old, new)
    if is_dead(op):  # otherwise the absorbed op still reads it, and the two are erased together
        rewrite.erase(op)
    return rebuilt


def add_result(rewrite: Rewrite, op: kernel.RegionKernel, compute: Compute) -> SSAValue:
    """Rebuilds a kernel at the root of the rewrite, with a new result that replaces the root, and returns that."""
    dependents = dependents_between(op, rewrite.root)
    grown = rebuild(rewrite, op, [result for result in op.results if is_read_elsewhere(result, rewrite.root)], compute)
    move_after(grown, dependents)
    return grown.results[-1]


@builder
def absorb(rewrite: Rewrite, out: OpResult, into: SSAValue) -> SSAValue:
    """Moves the elementwise op that gives `out` into the body of the kernel that gives `into`, and returns its value.

    The kernel moves down to that op, where all the operands exist, and the kernel's earlier readers move below it.
    """
    op = kernel_of(into)
    if len(op.results) == 1 and into.type == out.type and only_user(out, into) and not op.sizes():
        extend_region(rewrite, op.body, out.op, into)  # the usual case: the results stay, so the op can too
        Operation.detach(op)
        Rewriter.insert_op(op, InsertPoint.before(out.op))
        into.name_hint = out.name_hint
        return into
    return add_result(rewrite, op, lambda body, at_point: inline_elementwise(body, out.op, at_point))
