"""The builder with which the torch and StableHLO importers create opf ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.opf.windows import Window
from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import built_in_op
from opfuse.support.elements import BY_TYPE, I64, Element, Kind

Operand = SSAValue | float | Size
Translator = Callable[..., Any]
_Translator = TypeVar("_Translator", bound=Translator)
_LARGE_WINDOW, _LONG_RUN = 128, 32  # elements


class Unsupported(Exception):
    """Raised for an op, or a form of one, that opf cannot express. The message, if any, says which form."""


class Translators(dict[str, Translator]):
    """The functions that translate a framework's ops to opf, by op name."""

    def register(self, *names: str) -> Callable[[_Translator], _Translator]:
        """Returns a decorator that adds a translator for the named ops."""

        def add(translator: _Translator) -> _Translator:
            self.update(dict.fromkeys(names, translator))
            return translator

        return add


def for_element(name: str, of: Element) -> str:
    """Returns the op's name for that element type. opf has no boolean add or mul, so they become `or` and `and`."""
    return {"add": "or", "mul": "and"}.get(name, name) if of.kind is Kind.BOOL else name


class Builder(Rewrite):
    """Inserts opf ops before the op that is being translated.

    `ops("add", x, 1)` inserts an op, verifies it, and returns its result, or a tuple if it has several. A number among
    the operands becomes a constant with the element type of the last tensor operand.
    """

    @overload
    def __call__(
        self, name: Literal["sort", "topk"], *operands: Operand, **attributes: Any
    ) -> tuple[SSAValue, SSAValue]: ...

    @overload
    def __call__(self, name: str, *operands: Operand, type: Attribute | None = None, **attributes: Any) -> SSAValue: ...

    def __call__(self, name: str, *operands: Operand, type: Attribute | None = None, **attributes: Any) -> Any:
        return self._build(name, operands, type, attributes)

    def _build(self, name: str, operands: Sequence[Operand], type: Attribute | None, attributes: dict[str, Any]) -> Any:
        op_class, tensors = built_in_op(name), [each for each in operands if isinstance(each, SSAValue)]
        assert op_class is not None
        values = [each if isinstance(each, SSAValue) else self.tensor(each, element(tensors[-1])) for each in operands]
        try:
            op = self.insert(op_class.of(values, None if type is None else [type], **attributes))
            op.check()
        except VerifyException as error:
            raise Unsupported(f"as {op_class.name}, it {error}") from None
        return op.results[0] if len(op.results) == 1 else tuple(op.results)

    def tensor(self, x: Operand, of: Element) -> SSAValue:
        """Converts a tensor, a size or a number to a tensor with the element type `of`."""
        if isinstance(x, SSAValue):
            return x if element(x) is of else self("cast", x, type=tensor_type(static_shape(x), of))
        if isinstance(x, Size):
            return self("cast", self.index(x), type=tensor_type((), of))
        return self.constant(x, tensor_type((), of))

    def filled(self, shape: Sequence[Dim], x: Operand, of: Element) -> SSAValue:
        """Returns x, converted to the element type `of` and broadcast to `shape`."""
        value = self.tensor(x, of)
        return value if value.type == tensor_type(shape, of) else self.broadcast(value, shape)

    def compare(self, a: Operand, predicate: str, b: Operand) -> SSAValue:
        return self("compare", a, b, predicate=predicate)

    def iota(self, shape: Sequence[Dim], axis: int = 0, of: Element = I64) -> SSAValue:
        sizes = (self.index(size) for size in shape if not isinstance(size, int))
        return self("iota", *sizes, type=tensor_type(shape, of), axis=axis)

    def along(self, axis: int, size: Dim, rank: int) -> SSAValue:
        """Returns 0, 1, 2 and so on along `axis`, in a tensor of that rank whose other sizes are 1."""
        return self.iota([size if other == axis else 1 for other in range(rank)], axis)

    def transposed(self, x: SSAValue, perm: Sequence[int]) -> SSAValue:
        return x if list(perm) == list(range(rank(x))) else self("transpose", x, perm=list(perm))

    def moved(self, x: SSAValue, axis: int, to: int) -> SSAValue:
        """Returns x with `axis` moved to the position `to`, as NumPy's moveaxis does."""
        others = [other for other in range(rank(x)) if other != axis % rank(x)]
        return self.transposed(x, [*others[: to % rank(x)], axis % rank(x), *others[to % rank(x) :]])

    def reversed(self, x: SSAValue, axes: Sequence[int]) -> SSAValue:
        for axis in axes:
            x = self("slice", x, axis=axis, step=-1)
        return x

    def scatter_reduce(self, kind: str, x: SSAValue, indices: SSAValue, updates: SSAValue, axis: int) -> SSAValue:
        """Inserts that op. opf has no boolean sum or product, so they become a maximum and a minimum."""
        kind = {"sum": "max", "prod": "min"}.get(kind, kind) if element(x).kind is Kind.BOOL else kind
        return self("scatter_reduce", x, indices, updates, axis=axis, kind=kind)

    def reduce_window(
        self, kind: str, windows: Sequence[Window], *operands: SSAValue, type: Attribute | None = None
    ) -> SSAValue:
        """Inserts that op or, for large windows that tile x, a reduction, in which many threads share a window."""
        x, sizes = operands[0], {each.axis: each.size for each in windows}
        run = 1  # of a window's elements that lie together
        for axis, size in reversed(list(enumerate(static_shape(x)))):
            run *= sizes.get(axis, 1)
            if sizes.get(axis, 1) != size:
                break
        is_large = math.prod(sizes.values()) >= _LARGE_WINDOW or run >= _LONG_RUN
        is_plain = len(operands) == 1 and kind != "argmax" and is_large
        if is_plain and all(each.tiles(static_shape(x)[each.axis]) for each in windows):
            split = [(size // sizes.get(axis, 1), sizes.get(axis, 1)) for axis, size in enumerate(self.shapes[x])]
            tiles = self.reshape(x, [size for pair in split for size in pair])
            tiles = self.tensor(tiles, BY_TYPE[type.element_type]) if isinstance(type, TensorType) else tiles
            return self("reduce", tiles, kind=kind, axes=list(range(1, 2 * len(split), 2)))
        return self(
            "reduce_window",
            *operands,
            type=type,
            kind=kind,
            axes=[each.axis for each in windows],
            window=[each.size for each in windows],
            strides=[each.stride for each in windows],
            dilations=[each.dilation for each in windows],
            padding=[amount for each in windows for amount in (each.before, each.after)],
        )
