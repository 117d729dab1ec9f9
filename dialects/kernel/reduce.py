"""`kernel.reduce`: reductions along rows."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    prop_def,
)

from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.base import FreeDomainKernel
from opfuse.dialects.kernel.region_ops import (
    FoldOp,
    IndexOp,
    LoadOp,
)
from opfuse.dialects.opf.layers import SEARCHES, expect_searchable
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import is_tensor, rank, static_shape


@irdl_op_definition
class ReduceOp(FreeDomainKernel):
    """Work on rows, which run along `axes`. A result has a value for each point, or one for each row."""

    name = "kernel.reduce"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, FoldOp)
    axes = prop_def(ArrayAttr)

    def is_per_row(self, result: int) -> bool:
        shape = static_shape(self.results[result])
        return all(shape[axis] == 1 for axis in normalize_axes(self.option("axes"), len(shape)))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = super().result_shapes(shapes)[0]
        axes = normalize_axes(self.option("axes"), len(domain))
        if any(isinstance(op, FoldOp) and op.option("kind") in SEARCHES for op in self.block.ops):
            expect_searchable(shapes, domain, axes)
        sources, found = self._sources(), []
        for result, value in zip(self.results, self.yielded, strict=True):
            is_per_row = rank(result) == len(domain) and self.is_per_row(result.index)
            folded = set(axes) - self._varying_axes(sources[value], len(domain)) if is_per_row else set()
            found.append(tuple(1 if axis in folded else size for axis, size in enumerate(domain)))
        return found

    def _varying_axes(self, sources: set[SSAValue], rank: int) -> set[int]:
        axes = {each.owner.option("axis") for each in sources if isinstance(each.owner, IndexOp)}
        for value, argument in self.inputs():
            if argument in sources and not is_tensor(argument):
                shape = static_shape(value)
                axes.update(axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1)
        return axes
