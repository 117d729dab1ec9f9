"""What the importers write `opf` with."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import find_op
from opfuse.support.elements import I64, Element, Kind

Operand = SSAValue | float | Size


class Unsupported(Exception):
    """An op, or a form of one, that opf cannot say. The text, if any, says which form."""


def for_element(name: str, of: Element) -> str:
    """The frameworks add and multiply booleans, and opf does not."""
    return {"add": "or", "mul": "and"}.get(name, name) if of.kind is Kind.BOOL else name


class Builder(Rewrite):
    """`ops("add", x, 1)` inserts a checked op. A number takes the element of the last tensor beside it."""

    def __call__(self, name: str, *operands: Operand, type: Attribute | None = None, **attributes: Any) -> Any:
        op_class, tensors = find_op(name), [each for each in operands if isinstance(each, SSAValue)]
        assert op_class is not None
        values = [each if isinstance(each, SSAValue) else self.tensor(each, element(tensors[-1])) for each in operands]
        try:
            op = self.insert(op_class.of(values, None if type is None else [type], **attributes))
            op.check()
        except VerifyException as error:
            raise Unsupported(f"as {op_class.name}, it {error}") from None
        return op.results[0] if len(op.results) == 1 else tuple(op.results)

    def tensor(self, x: Operand, of: Element) -> SSAValue:
        """A tensor, a size or a number as a tensor of that element."""
        if isinstance(x, SSAValue):
            return x if element(x) is of else self("cast", x, type=tensor_type(static_shape(x), of))
        if isinstance(x, Size):
            return self("cast", self.index(x), type=tensor_type((), of))
        return self.constant(x, tensor_type((), of))

    def filled(self, shape: Sequence[Dim], x: Operand, of: Element) -> SSAValue:
        value = self.tensor(x, of)
        return value if value.type == tensor_type(shape, of) else self.broadcast(value, shape)

    def compare(self, a: Operand, predicate: str, b: Operand) -> SSAValue:
        return self("compare", a, b, predicate=predicate)

    def iota(self, shape: Sequence[Dim], axis: int = 0, of: Element = I64) -> SSAValue:
        sizes = (self.index(size) for size in shape if not isinstance(size, int))
        return self("iota", *sizes, type=tensor_type(shape, of), axis=axis)

    def along(self, axis: int, size: Dim, rank: int) -> SSAValue:
        """The coordinates along one axis, which broadcast along the others."""
        return self.iota([size if other == axis else 1 for other in range(rank)], axis)

    def transposed(self, x: SSAValue, perm: Sequence[int]) -> SSAValue:
        return x if list(perm) == list(range(rank(x))) else self("transpose", x, perm=list(perm))

    def moved(self, x: SSAValue, axis: int, to: int) -> SSAValue:
        others = [other for other in range(rank(x)) if other != axis % rank(x)]
        return self.transposed(x, [*others[: to % rank(x)], axis % rank(x), *others[to % rank(x) :]])

    def reversed(self, x: SSAValue, axes: Sequence[int]) -> SSAValue:
        for axis in axes:
            x = self("slice", x, axis=axis, step=-1)
        return x

    def truncated(self, x: SSAValue) -> SSAValue:
        if element(x).kind is not Kind.FLOAT:
            return x
        fraction = self("rem", x, 1)  # NaN for an infinity
        whole = self("select", self.compare(fraction, "eq", x), self("mul", x, 0), self("sub", x, fraction))  # keeps -0
        return self("select", self.compare(fraction, "eq", fraction), whole, x)

    def rounded(self, x: SSAValue, towards: int) -> SSAValue:
        """The floor for -1, and the ceiling for 1."""
        whole = self.truncated(x)
        return self("select", self.compare(whole, "gt" if towards < 0 else "lt", x), self("add", whole, towards), whole)
