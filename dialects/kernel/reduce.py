"""`kernel.reduce`: reductions along rows."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fold_passes import fold_passes, folds_of
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.kernel.region_ops import FoldOp, IndexOp, LoadOp
from opfuse.dialects.kernel.spec import expect_tensors
from opfuse.dialects.opf.layers import SEARCHES, expect_searchable
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import is_tensor, rank, static_shape


class ReduceSpec(DomainSpec, family="reduce"):
    axes: tuple[int, ...]
    folds: int = 1
    passes: int = 1  # over a row, to compute all the folds with online algorithms
    folded: tuple[int, ...] = ()  # the inputs that a fold reads at the point
    per_row: tuple[int, ...] = ()  # the outputs that have one element for each row

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        super().verify(inputs, outputs)
        expect_tensors("folded", self.folded, inputs[: self.inputs])
        expect_tensors("per_row", self.per_row, outputs)
        if sorted(normalize_axes(self.axes, len(inputs) - self.inputs)) != list(self.axes):
            raise VerifyException("expected 'axes' to ascend, from 0 or more")


class Reduction(DomainKernel):
    """A kernel that runs its body along rows, which span `axes`.

    A result has an element for each point, as a softmax's does, or one for each row, as a sum's does.
    """

    axes = prop_def(ArrayAttr)

    def reduced_axes(self) -> list[int]:
        return sorted(normalize_axes(self.option("axes"), rank(self.results[0])))

    def is_per_row(self, result: int) -> bool:
        shape = static_shape(self.results[result])
        return all(shape[axis] == 1 for axis in normalize_axes(self.option("axes"), len(shape)))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = super().result_shapes(shapes)[0]
        axes = normalize_axes(self.option("axes"), len(domain))
        if any(isinstance(op, FoldOp) and op.option("kind") in SEARCHES for op in self.body.block.ops):
            expect_searchable(shapes, domain, axes)
        sources, found = self.body.sources(), []
        for result, value in zip(self.results, self.body.yielded, strict=True):
            is_per_row = rank(result) == len(domain) and self.is_per_row(result.index)
            folded = set(axes) - self._varying_axes(sources[value], len(domain)) if is_per_row else set()
            found.append(tuple(1 if axis in folded else size for axis, size in enumerate(domain)))
        return found

    def _varying_axes(self, sources: set[SSAValue], rank: int) -> set[int]:
        axes = {each.owner.option("axis") for each in sources if isinstance(each.owner, IndexOp)}
        for value, argument in self.body.inputs():
            if argument in sources and not is_tensor(argument):
                shape = static_shape(value)
                axes.update(axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1)
        return axes


@irdl_op_definition
class ReduceOp(Reduction):
    """Runs its body along rows; a `kernel.fold` in it reduces a row."""

    name = "kernel.reduce"
    body = FusedRegionDef(ops=(IndexOp, LoadOp, FoldOp))

    def spec(self, shapes: Shapes) -> ReduceSpec:
        axes = normalize_axes(self.option("axes"), len(self.domain(shapes)))
        return ReduceSpec(
            axes=tuple(sorted(axes)),
            folds=len(folds_of(self.body)),
            passes=len(fold_passes(self.body, online=True)),
            folded=self.folded_inputs(),
            per_row=tuple(filter(self.is_per_row, range(len(self.results)))),
            loads=loads_of(self.body, len(self.domain(shapes))),
            **self.domain_fields(),
        )

    def folded_inputs(self) -> tuple[int, ...]:
        """Returns the numbers of the inputs that some fold reads at the point."""
        sources = self.body.sources()
        read = {source for fold in folds_of(self.body) for source in sources[fold.x]}
        return tuple(held.index for x, held in self.body.inputs() if held in read and is_tensor(x) != is_tensor(held))
