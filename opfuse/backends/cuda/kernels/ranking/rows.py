"""The rows of a sort or a sampling, as each of its steps sees them."""

from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I64
from opfuse.support.errors import OpfuseError

_BATCH = 8  # of cluster.cuh


class SortRows(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    values: Annotated[Operand, "Operand<RANK>"]
    indices: Annotated[Operand, "Operand<RANK>"]
    count: int
    length: int  # of a row of items


@dataclass(frozen=True)
class Sorting:
    """A sort along the last axis. An item is a key and its index."""

    name: str
    source: str
    x: View
    values: View
    indices: View
    items: View | None = None  # those that are left of each row after a selection

    @property
    def spec(self) -> str:
        return instance("WithIndex", "Spec", self.indices.element)

    @property
    def rank(self) -> int:
        return len(self.x.shape)

    @property
    def rows(self) -> int:
        return self.x.count // self.x.shape[-1]

    @property
    def length(self) -> int:
        return self.items.shape[1] if self.items else self.x.shape[-1]

    @property
    def kept(self) -> int:
        return self.values.shape[-1]

    @property
    def item_bytes(self) -> int:
        return 16 if self.x.element.bits == 64 else 8

    def allocate_items(self, plan: Plan, length: int) -> View:
        return plan.allocate([self.rows, length, self.item_bytes // 8], I64)

    def params(self) -> SortRows:
        x, values, indices = (Operand.of(view, self.rank) for view in (self.x, self.values, self.indices))
        return SortRows(x=x, values=values, indices=indices, count=self.rows, length=self.length)


def check_length(length: int) -> None:
    if length >= 2**31:
        raise OpfuseError(f"expected rows short enough for i32 indices, got {length:,} elements")


def cluster_shape(plan: Plan, rows: int, length: int) -> tuple[int, int]:
    """Returns the cluster size and the block size for one row. With few rows, larger clusters fill the GPU."""
    threads = 1024 if length > 8192 else 256
    idle = power_of_two(plan.device.multiprocessors // rows + 1) // 2 if plan.device.is_hopper else 1
    cluster = max(min(idle, power_of_two(ceil_div(length, _BATCH * threads)), plan.device.max_cluster), 1)
    # A cluster of 16 fits every GPC of every Hopper only if two blocks can share a multiprocessor.
    return (cluster, 512) if cluster > 8 and rows <= 4 else (min(cluster, 8), threads)
