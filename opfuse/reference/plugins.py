"""Calls the NumPy reference of a plug-in's op, and checks what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from opfuse.dialects.locations import location
from opfuse.dialects.plugin import Definition
from opfuse.dialects.shapes import Shapes
from opfuse.support.callers import raised_at
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError, counted


def call_reference(
    op: Operation, definition: Definition, operands: Sequence[Array], attributes: Mapping[str, Any]
) -> list[Array]:
    """Returns the results. The function receives copies of the operands, broadcast to one `...`."""
    schema, subject = definition.schema, f"the `numpy` function of '{definition.schema.name}'"
    batch, _, shapes = schema.infer([each.shape for each in operands], attributes, Shapes())
    leading: Any = batch
    copies = [
        np.array(np.broadcast_to(x, (*leading, *x.shape[x.ndim - len(each.sizes) :])) if each.is_batched else x)
        for each, x in zip(schema.operands, operands, strict=True)
    ]
    try:
        returned = definition.numpy(*copies, **schema.with_defaults(attributes))
        results = [np.asarray(each) for each in (returned if isinstance(returned, tuple) else [returned])]
    except Exception as error:
        raise OpfuseError(f"{subject} raised {raised_at(error)}", location(op)) from error
    if len(results) != len(shapes):
        raise OpfuseError(
            f"expected {subject} to give {counted(len(shapes), 'array')}, got {len(results)}", location(op)
        )
    for result, shape in zip(results, shapes, strict=True):
        if result.shape != shape or result.dtype.kind not in "biuf":
            wanted, given = f"real numbers of shape {list(shape)}", f"{result.dtype} of {list(result.shape)}"
            raise OpfuseError(f"expected {subject} to give {wanted}, got {given}", location(op))
    return results
