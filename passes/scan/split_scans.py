"""The fallback for a back end whose scans can neither sort nor keep an index: several kernels do that work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, tensor_type
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I1, I32, I64, Element, Kind


class _Split:
    """Builds kernels over a scan's domain, from copies of its region."""

    def __init__(self, rewrite: Rewrite, op: Operation) -> None:
        assert isinstance(op, kernel.ScanOp)
        self.rewrite, self.op, self.domain = rewrite, op, op.domain(rewrite.shapes)
        self.row_op = op.row_ops()[0]

    def type_of(self, of: Element) -> Any:
        return tensor_type(self.domain, of)

    def term(self, body: RegionBuilder) -> SSAValue:
        """Adds the work before the row op to the body, and returns that op's operand."""
        copies: dict[SSAValue, SSAValue] = {held: body.input(x, held.type) for x, held in self.op.body.inputs()}
        for inner in list(self.op.body.block.ops)[:-1]:
            body.block.add_op(inner.clone(copies))
        return copies[self.row_op.x]

    def stored_term(self) -> SSAValue:
        for value, held in self.op.body.inputs():
            if held is self.row_op.x and value.type == self.type_of(element(held)):
                return value
        term = self.term(body := RegionBuilder(self.rewrite))
        return body.finish(kernel.MapOp, [term], [self.type_of(element(term))], self.domain).results[0]

    def rest(
        self, values: SSAValue, index: Callable[[RegionBuilder], SSAValue]
    ) -> tuple[RegionBuilder, list[SSAValue]]:
        """Returns a region, and what it yields, for the work after the row ops."""
        body = RegionBuilder(self.rewrite)
        known: Mapping[SSAValue, SSAValue] = {
            each.result: body.cast(index(body), I64) if each.gives_index else body.read(values)
            for each in self.op.row_ops()
        }
        return body, body.include(self.op.body, known=known)


def _row_ops(y: OpResult) -> list[kernel.RowOp]:
    assert isinstance(y.op, kernel.ScanOp)
    return y.op.row_ops()


@predicate
def sorts_rows(y: OpResult) -> bool:
    return any(isinstance(each, kernel.SortedOp) for each in _row_ops(y))


@predicate
def finds_running_indices(y: OpResult) -> bool:
    return any(isinstance(each, kernel.RunningOp) and each.gives_index for each in _row_ops(y))


def _is_value(value: SSAValue) -> bool:
    return isinstance(value.owner, kernel.RowOp) and not value.owner.gives_index


def _is_index(value: SSAValue) -> bool:
    source = value.owner.x.owner if isinstance(value.owner, opf.CastOp) else value.owner
    return isinstance(source, kernel.RowOp) and source.gives_index and element(value) in (I32, I64)


@builder
def around_sort(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the scan's results, from a kernel.sort and whichever of a map before it and one after it are needed."""
    split = _Split(rewrite, y.op)
    op, x = split.op, split.stored_term()
    index = next((element(each) for each in op.body.yielded if _is_index(each)), I32)
    options = {"axis": op.axis, "descending": split.row_op.properties.get("descending")}
    values, indices = rewrite.insert(kernel.SortOp.of([x], [x.type, split.type_of(index)], **options)).results
    plain = [indices if _is_index(each) else values if _is_value(each) else None for each in op.body.yielded]
    if [each and each.type for each in plain] == list(op.result_types):
        return list(filter(None, plain))
    body, yielded = split.rest(values, lambda body: body.read(indices))
    return body.finish(kernel.MapOp, yielded, op.result_types, split.domain).results


@builder
def in_two_scans(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the scan's results, from two that keep no index.

    The first marks the elements that set or tie the record. The second carries the latest mark's index forward.
    """
    split, body = _Split(rewrite, y.op), RegionBuilder(rewrite)
    op, x = split.op, split.term(body)
    best = body.make(kernel.RunningOp, [x], element(x), kind=split.row_op.value_kind)
    is_best = body("compare", x, best, predicate="eq")
    if element(x).kind is Kind.FLOAT:
        is_best = body("or", is_best, body("compare", x, x, predicate="ne"))
    types = [split.type_of(element(x)), split.type_of(I1)]
    values, marks = body.finish(kernel.ScanOp, [best, is_best], types, split.domain, **op.options()).results

    def latest(body: RegionBuilder) -> SSAValue:
        index = body.cast(body.make(kernel.IndexOp, [], I64, axis=op.option("axis") % len(split.domain)), I32)
        kind, unmarked = ("max", 0) if op.reverse is None else ("min", 2**31 - 1)
        return body.make(kernel.RunningOp, [body("select", body.read(marks), index, unmarked)], I32, kind=kind)

    if all(map(_is_value, op.body.yielded)):
        return [values] * len(op.results)
    body, yielded = split.rest(values, latest)
    computed = [number for number, each in enumerate(op.body.yielded) if not _is_value(each)]
    types = [op.result_types[number] for number in computed]
    second = body.finish(kernel.ScanOp, [yielded[number] for number in computed], types, split.domain, **op.options())
    results = dict(zip(computed, second.results, strict=True))
    return [results.get(number, values) for number in range(len(yielded))]


class SplitScans(RulePass):
    """Leaves each kernel.scan with one running total, and no index. Lowering runs it where it must."""

    name = "split-scans"
    RULES = ("split_scans.rules",)
