"""Merges a kernel.map into the kernel.map or kernel.reduce that reads it."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, region
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import is_tensor, static_shape, stretches
from opfuse.passes.absorb import (
    MAX_INPUTS,
    MAX_REGION_OPS,
    MAX_RESULTS,
    dependents_between,
    is_read_elsewhere,
    kernel_of,
    move_after,
)
from opfuse.passes.body import Body
from opfuse.rules.rewrite import Rewrite, is_dead
from opfuse.rules.vocabulary import builder, predicate


@predicate
def reads_each_once(out: OpResult, y: OpResult) -> bool:
    """Whether out's kernel reads the results of y's at its own point only, and with no broadcasting."""
    reader = kernel_of(out)
    domain = tuple(Size.of(size).constant for size in reader.domain(Shapes()))
    is_pointwise = all(not is_tensor(argument) for value, argument in reader.inputs() if value.owner is y.op)
    return is_pointwise and not stretches(static_shape(y), domain)


@predicate
def can_hold(out: OpResult, y: OpResult) -> bool:
    """Whether out's kind of kernel takes the ops of y's, and has room for them."""
    reader, producer = kernel_of(out), kernel_of(y)
    gathers = any(isinstance(op, region.IndexOp | region.LoadOp) for op in producer.block.ops)
    inputs = {value for op in (reader, producer) for value, _ in op.inputs()} - set(producer.results)
    results = len(reader.results) + sum(is_read_elsewhere(result, reader) for result in producer.results)
    length = len(reader.block.ops) + len(producer.block.ops)
    fits = len(inputs) <= MAX_INPUTS and results <= MAX_RESULTS and length <= MAX_REGION_OPS
    return fits and (isinstance(reader, kernel.MapOp) or not gathers)


@builder
def merged(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """One kernel with both regions. What others read of y's kernel becomes further results."""
    reader, producer = kernel_of(out), kernel_of(y)
    dependents = dependents_between(producer, reader)
    keep = [result for result in producer.results if is_read_elsewhere(result, reader)]
    rewrite.shapes.visit(producer)  # so that no size is asked of its results

    body = Body(rewrite)
    at_point: dict[SSAValue, SSAValue] = dict(zip(producer.results, body.include(producer), strict=True))
    yielded = [*body.include(reader, known=at_point), *(at_point[result] for result in keep)]
    types = [result.type for result in (*reader.results, *keep)]
    both = body.finish(type(reader), yielded, types, reader.domain(rewrite.shapes), **reader.options())

    for old, new in zip(keep, both.results[len(reader.results) :], strict=True):
        rewrite.redirect(old, new)
    move_after(both, dependents)
    if is_dead(producer):
        rewrite.erase(producer)
    return both.results[: len(reader.results)]
