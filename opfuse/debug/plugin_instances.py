"""Proposes operands and attributes for a plug-in's op in a generated program, from its schema."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from opfuse.dialects.schema import Schema, TensorSchema
from opfuse.dialects.values import StaticShape
from opfuse.support.elements import ELEMENTS, Element

_VALUES: dict[type, Sequence[Any]] = {int: (2, 1, 3), float: (0.25, 2.0), bool: (True,)}


def attribute_options(schema: Schema) -> dict[str, Sequence[Any]]:
    """Returns the values to try for each attribute, in which None leaves it out."""
    attributes = schema.attributes.items()
    return {name: (*[None] * (each.default is not None), *_VALUES[each.type]) for name, each in attributes}


def operand_types(
    schema: Schema, result: StaticShape, of: Element, pick_size: Callable[[str], int | None]
) -> list[tuple[StaticShape, Element]]:
    """Returns a shape and an element for each operand, so that the first result is likely to be as given."""
    first = schema.results[0]
    batch = result[: max(len(result) - len(first.sizes), 0)] if first.is_batched else ()
    sizes = dict(zip(map(ast.unparse, reversed(first.sizes)), reversed(result), strict=False))

    def size(written: str) -> int | None:
        if written not in sizes:
            sizes[written] = int(written) if written.isdigit() else pick_size(written)
        return sizes[written]

    def type_of(tensor: TensorSchema) -> tuple[StaticShape, Element]:
        shape = (*(batch if tensor.is_batched else ()), *map(size, map(ast.unparse, tensor.sizes)))
        return shape, next((each for each in ELEMENTS if each.name == tensor.element), of)

    return list(map(type_of, schema.operands))
