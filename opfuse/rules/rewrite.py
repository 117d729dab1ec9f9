"""The rewriter through which rules and builders change the program."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import LocationAttr, TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import is_side_effect_free

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.donation import updates_donation
from opfuse.dialects.locations import named_location
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Materializer, Shape
from opfuse.dialects.values import MAX_SPLAT_ELEMENTS, element, make_constant, tensor_type
from opfuse.support.elements import Array

_Operation = TypeVar("_Operation", bound=Operation)


class Rewrite:
    """Inserts ops before `root`, with its location, and records the changes for the driver's worklist."""

    def __init__(self, root: Operation, matched: Sequence[SSAValue] = ()) -> None:
        self.root = root
        self.matched = matched  # the values of the pattern's lines
        self.replacement: Sequence[SSAValue] = ()  # of the root's results, once a rule has been applied
        self.inserted: list[Operation] = []
        self.touched: list[Operation] = []  # ops with a new operand, which may now match

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes()

    @cached_property
    def index(self) -> Materializer:
        """Builds the `index` value of a symbolic size."""
        return Materializer(self.insert)

    def insert(self, op: _Operation, location: LocationAttr | None = None) -> _Operation:
        op.location = location or (named_location(self.root) if isinstance(op, kernel.KernelOp) else self.root.location)
        Rewriter.insert_op(op, InsertPoint.before(self.root))
        self.inserted.append(op)
        return op

    def op(self, op_class: type[Op], *operands: SSAValue, type: Attribute | None = None, **attributes: Any) -> SSAValue:
        """Inserts an op, and returns its first result. The type is inferred unless given."""
        return self.insert(op_class.of(operands, None if type is None else [type], **attributes)).results[0]

    def constant(self, contents: float | Array, type: Attribute) -> SSAValue:
        shape = type.get_shape() if isinstance(type, TensorType) else ()
        if np.ndim(contents) == 0 and math.prod(shape) > MAX_SPLAT_ELEMENTS and isinstance(type, TensorType):
            return self.broadcast(self.constant(contents, TensorType(type.element_type, ())), shape)
        return self.insert(make_constant(contents, type)).result

    def result_shape(self) -> Shape:
        """Returns the shape of the root's first result, in terms of its operands' sizes."""
        self.shapes.visit(self.root)
        return self.shapes[self.root.results[0]]

    def reshape(self, x: SSAValue, shape: Sequence[Dim], type: Attribute | None = None) -> SSAValue:
        """Returns x in another shape, folding earlier reshapes. A `type`, if given, says which sizes are static."""
        while isinstance(x.owner, opf.ReshapeOp):  # a chain of them would hide x from the rules until canonicalize
            x = x.owner.x
        type = type or tensor_type(shape, element(x))
        stated = type.get_shape()  # type: ignore[attr-defined]
        unknown = [size for size, static in zip(shape, stated, strict=True) if static < 0]
        is_implied = not unknown or (len(unknown) == 1 and 0 not in stated)
        if is_implied and x.type == type:
            return x
        sizes = [] if is_implied else map(self.index, unknown)
        return self.op(opf.ReshapeOp, x, *sizes, type=type)

    def broadcast(self, x: SSAValue, shape: Sequence[Dim], type: Attribute | None = None) -> SSAValue:
        """Returns x broadcast to a shape. A `type`, if given, says which sizes are static."""
        type = type or tensor_type(shape, element(x))
        unknown = [size for size, static in zip(shape, type.get_shape(), strict=True) if static < 0]  # type: ignore[attr-defined]
        return self.op(opf.BroadcastOp, x, *map(self.index, unknown), type=type)

    def redirect(self, old: SSAValue, new: SSAValue) -> None:
        self.touched += [use.operation for use in old.uses]
        if new.name_hint is None and new.owner in self.inserted:
            new.name_hint = old.name_hint
        old.replace_all_uses_with(new)

    def replace(self, op: Operation, values: Sequence[SSAValue | None]) -> None:
        """Replaces the uses of the op's results, and erases it. None stands for a result with no uses."""
        for old, new in zip(op.results, values, strict=True):
            if new is not None:
                self.redirect(old, new)
        kept = [value.owner for value in values if value is not None]  # even if nothing reads them
        self.erase(op, kept)
        for other in reversed(self.inserted):
            if other.parent is not None and other not in kept and is_dead(other):
                self.erase(other, kept)

    def erase(self, op: Operation, kept: Sequence[object] = ()) -> None:
        """Erases the op, and then any producers that become dead, except those in `kept`."""
        worklist = [op]
        while worklist:
            current = worklist.pop()
            producers = [operand.owner for operand in current.operands]
            Rewriter.erase_op(current)
            for producer in dict.fromkeys(producers):
                if isinstance(producer, Operation) and producer not in kept and is_dead(producer):
                    worklist.append(producer)

    def undo(self) -> None:
        for op in reversed(self.inserted):
            Rewriter.erase_op(op)


def is_dead(op: Operation) -> bool:
    is_unused = bool(op.results) and all(result.first_use is None for result in op.results)
    return is_unused and is_side_effect_free(op) and not updates_donation(op)
