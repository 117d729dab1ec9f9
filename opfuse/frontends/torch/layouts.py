"""Keeps work on channels-last tensors in that order, so that it needs no transposing copies.

`opf` tensors are values, and kernels store them row-major. So a channels-last NCHW tensor is represented as the
transpose of an NHWC one, and ops on it are applied to the NHWC tensor. `canonicalize` cancels the transposes between.
"""

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import rank, static_shape
from opfuse.frontends.torch.strides import hint, memory_order
from opfuse.passes.importing.builder import Builder, Operand


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def has_channels_last(tensor: torch.Tensor) -> bool:
    """Returns whether axis 1 is the innermost in memory, although a longer axis follows it."""
    long = [axis for axis in memory_order(tensor) if hint(tensor.shape[axis]) != 1]
    return long[-1:] == [1] and max(long) > 1 and long[:-1] == sorted(long[:-1])


class LayoutBuilder(Builder):
    """A builder whose elementwise ops, slices, concatenations and gathers stay channels last if an operand is."""

    def __init__(self, root: Operation) -> None:
        super().__init__(root)
        self.channels_last: set[SSAValue] = set()  # values whose axis 1 is the innermost in memory

    def to_channels_last(self, x: SSAValue, to_rank: int | None = None) -> SSAValue:
        """Returns x with its channels moved to the last axis. x is first given leading axes, up to `to_rank`."""
        to_rank = to_rank or rank(x)
        shape = (1,) * (to_rank - rank(x)) + self.shapes[x]
        if rank(x) == to_rank and x in self.channels_last:
            return self.moved(x, 1, -1)
        if shape[1] == 1 or all(size == 1 for size in shape[2:]):  # no element moves
            return self.reshape(x, [shape[axis] for axis in channels_last_order(to_rank)])
        return self.moved(x if rank(x) == to_rank else self.reshape(x, shape), 1, -1)

    def from_channels_last(self, x: SSAValue) -> SSAValue:
        """Returns x with its last axis moved to position 1, as a value that is known to be channels last."""
        self.channels_last.add(result := self.moved(x, -1, 1))
        return result

    def _follows_channels_last(self, tensors: Sequence[SSAValue]) -> bool:
        """Returns whether an op on these tensors is done channels last. As in torch, the first large one decides."""
        if not self.channels_last or not tensors:
            return False
        first = max(tensors, key=lambda each: (rank(each), sum(size != 1 for size in static_shape(each))))
        if rank(first) > 3 and isinstance(first.owner, opf.TransposeOp):  # the model's own permute from NHWC
            return first.owner.permutation() == [0, rank(first) - 1, *range(1, rank(first) - 1)]
        return first in self.channels_last

    def _build(self, name: str, operands: Sequence[Operand], type: Attribute | None, attributes: dict[str, Any]) -> Any:
        tensors = [each for each in operands if isinstance(each, SSAValue) and rank(each)]
        has_axis = name in ("slice", "concat") or (name == "take" and len(tensors) == 2 and rank(tensors[1]) == 1)
        if not (has_axis or name == "cast" or name in opf.TABLE_OPS) or not self._follows_channels_last(tensors):
            return super()._build(name, operands, type, attributes)
        order = channels_last_order(most := max(map(rank, tensors)))
        if has_axis:
            attributes = attributes | {"axis": order.index(attributes["axis"] % most)}
        if isinstance(type, TensorType):
            type = TensorType(type.element_type, [type.get_shape()[axis] for axis in order])
        moved: dict[Operand, Operand] = {
            each: self.to_channels_last(each, most) for each in tensors if rank(each) == most or not has_axis
        }
        inner = [moved.get(each, each) for each in operands]
        return self.from_channels_last(super()._build(name, inner, type, attributes))
