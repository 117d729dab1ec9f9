"""The base classes of kernel ops."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Region, SSAValue
from xdsl.irdl import traits_def, var_result_def
from xdsl.traits import IsolatedFromAbove, Pure
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op
from opfuse.dialects.kernel.fused_region import FusedRegion, FusedRegionDef
from opfuse.dialects.kernel.region_ops import YieldOp
from opfuse.dialects.kernel.spec import KernelSpec
from opfuse.dialects.locations import Origin, origins
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element, is_index
from opfuse.support.elements import Array, Element


class KernelOp(Op):
    """An op that becomes one `launch.run`.

    Its operands are its main ones, such as a GEMM's A and B, and then the inputs of each region in turn. The size of
    each group follows from the region's arguments, so there is no attribute for it, and rules see one flat list.
    """

    REGION_DEFS: ClassVar[tuple[FusedRegionDef, ...]] = ()

    traits = traits_def(Pure(), IsolatedFromAbove())

    @classmethod
    def create(cls, *, regions: Sequence[Region] = (), **rest: Any) -> Self:
        left_out = cls.REGION_DEFS[: max(len(cls.REGION_DEFS) - len(regions), 0)]
        if all(each.optional for each in left_out):
            regions = [*(Region() for _ in left_out), *regions]
        return super().create(regions=regions, **rest)

    def fused_regions(self, before: int | None = None) -> list[FusedRegion]:
        """Returns the regions that are present, or those of them before an index."""
        return [FusedRegion(self, each) for each in self.REGION_DEFS[:before] if self.regions[each.index].first_block]

    def main_operand_count(self) -> int:
        return len(self.operands) - sum(len(each.arguments) for each in self.fused_regions())

    def check_regions(self) -> None:
        for definition, region in zip(self.REGION_DEFS, self.regions, strict=True):
            if len(region.blocks) != 1 and (region.blocks or not definition.optional):
                raise VerifyException(f"expected a region of one block, '{definition.name}'")
        for each in self.fused_regions():
            each.verify()

    def absorbed(self) -> list[Origin]:
        """Returns the ops whose work the kernel does, in order. For parsed IR, that is just what its regions hold."""
        inner = (op for each in self.fused_regions() for op in each.block.ops)
        fused = (origin for op in inner if not isinstance(op, arith.ConstantOp | YieldOp) for origin in origins(op))
        return list(dict.fromkeys([*self.own_origins(), *fused]))

    def own_origins(self) -> list[Origin]:
        """Returns the ops whose work the kernel does outside its regions."""
        return origins(self)

    def kernel_name(self) -> str:
        """Returns a name for profilers, such as gemm_add_gelu: the family, and the first few ops fused into it."""
        own = self.own_origins()
        fused = dict.fromkeys(origin.name for origin in self.absorbed() if origin not in own)
        return re.sub(r"[^A-Za-z0-9]", "_", "_".join([self.name.partition(".")[2], *list(fused)[:4]]))[:64]

    def spec(self, shapes: Shapes) -> KernelSpec:
        raise NotImplementedError(f"{self.name} has no spec")

    def launch_inputs(self, shapes: Shapes) -> Sequence[SSAValue | Dim]:
        """Returns the operands of the launch, short of its outputs."""
        return self.operands

    def reference(self, run: Callable[..., list[Array]], *operands: Array) -> Sequence[Array]:
        """Computes the results in NumPy, for an op that the interpreter has no case for.

        `run(region, *given)` runs one of the regions at all points at once, and returns what it yields.
        """
        raise NotImplementedError(f"{self.name} has no reference")


class RegionKernel(KernelOp):
    """A kernel whose last region, its body, yields each result's element at every point."""

    outputs = var_result_def(TensorType)

    @property
    def body(self) -> FusedRegion:
        return FusedRegion(self, self.REGION_DEFS[-1])

    def sizes(self) -> Sequence[SSAValue]:
        """Returns the operands after the body's inputs, which give the sizes of the domain."""
        return self.operands[self.body.positions.stop :]

    def result_elements(self) -> Sequence[Element]:
        if len(self.body.yielded) != len(self.results):
            raise VerifyException("expected the region to end in a kernel.yield with a value for each result")
        if not all(map(is_index, self.sizes())):
            raise VerifyException("expected the region to have an argument for each input")
        return [element(value) for value in self.body.yielded]
