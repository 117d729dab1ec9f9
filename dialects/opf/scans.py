"""Scans, sorting and sampling."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, TensorType, UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from opfuse.dialects.base import PureOp, expect_kind, expect_least_rank, expect_rank
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape, count
from opfuse.dialects.values import element
from opfuse.support.elements import I1, I32, I64, Element, Kind


class Scan(PureOp):
    """A prefix scan along `axis` or, without one, over the flattened tensor."""

    x = operand_def(TensorType)
    result = result_def(TensorType)
    axis = opt_prop_def(IntegerAttr)
    exclusive = opt_prop_def(UnitAttr)
    reverse = opt_prop_def(UnitAttr)

    def result_elements(self) -> Sequence[Element]:
        if not self.results:
            return [I32 if element(self.x) is I1 else element(self.x)]
        return [expect_kind(self.result, Kind.NUMBER, "the result")]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        if self.axis is None:
            return [(count(shapes[self.x]),)]
        self.axis_of(self.x)
        return [shapes[self.x]]


@irdl_op_definition
class CumsumOp(Scan):
    name = "opf.cumsum"


@irdl_op_definition
class CumprodOp(Scan):
    name = "opf.cumprod"


class Indexed(PureOp):
    """An op that picks elements of x along an axis, and gives their indices too: i32, unless they are declared i64."""

    x = operand_def(TensorType)
    values = result_def(TensorType)
    indices = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        return [element(self.x), I64 if len(self.results) == 2 and element(self.indices) is I64 else I32]


class RunningExtreme(Indexed):
    """The greatest or least element so far along `axis`, and the index of the last to equal it. NaN beats any other."""

    KIND: ClassVar[str]
    axis = prop_def(IntegerAttr)
    reverse = opt_prop_def(UnitAttr)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        self.axis_of(self.x)
        return [shapes[self.x], shapes[self.x]]


@irdl_op_definition
class CummaxOp(RunningExtreme):
    name = "opf.cummax"
    KIND: ClassVar[str] = "max"


@irdl_op_definition
class CumminOp(RunningExtreme):
    name = "opf.cummin"
    KIND: ClassVar[str] = "min"


class Ranking(Indexed):
    """A stable sort along `axis` (the last by default) that keeps the first `k` (all by default)."""

    def sorted_axis(self) -> int:
        expect_least_rank(self.x, 1, "'x'")
        return self.axis_of(self.x) if "axis" in self.properties else -1

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        axis, shape = self.sorted_axis(), list(shapes[self.x])
        if (k := self.option("k")) is not None:
            shapes.require(k, "at least", 0, "'k'")
            shapes.require(shape[axis], "at least", k, "the sorted size")
            shape[axis] = k
        return [tuple(shape), tuple(shape)]


@irdl_op_definition
class SortOp(Ranking):
    name = "opf.sort"
    axis = prop_def(IntegerAttr)
    descending = opt_prop_def(UnitAttr)


@irdl_op_definition
class TopkOp(Ranking):
    name = "opf.topk"
    k = prop_def(IntegerAttr)


class Sampling(PureOp):
    """Samples one token from each row of logits, with temperature, top-k and top-p. `u` is uniform in [0, 1)."""

    logits = operand_def(TensorType)
    u = operand_def(TensorType)
    temperature = operand_def(TensorType)
    top_k = operand_def(TensorType)
    top_p = operand_def(TensorType)
    result = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        for name in ("logits", "u", "temperature", "top_p"):
            expect_kind(getattr(self, name), Kind.FLOAT, f"'{name}'")
        expect_kind(self.top_k, Kind.INTEGER, "'top_k'")
        return [I32]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        expect_rank(self.logits, 2, "'logits'")
        rows, vocabulary = shapes[self.logits]
        shapes.require(vocabulary, "at least", 1, "the vocabulary")
        for name in ("u", "temperature", "top_k", "top_p"):
            shapes.same(shapes[getattr(self, name)], (rows,), f"'{name}'")
        return [(rows,)]


@irdl_op_definition
class SampleOp(Sampling):
    name = "opf.sample"
