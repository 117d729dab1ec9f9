"""Makes attentions with the masks and biases that models have, for the rules that rewrite attention's regions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from opfuse.dialects.values import StaticShape, element, static_shape
from opfuse.passes.importing.builder import Builder
from opfuse.support.elements import F32, I1, I64, Element, Kind


def masked_attention(
    block: Block,
    of: Element,
    pick: Callable[[str, Sequence[Any]], Any],
    argument: Callable[[StaticShape, Element], SSAValue],
) -> SSAValue:
    """Appends an `opf.attention` whose mask is computed from indices and arguments, and returns its result."""
    block.add_op(end := func.ReturnOp())
    ops, of = Builder(end), of if of.kind is Kind.FLOAT else F32
    batch, queries, keys = pick("batch", (2, 1)), pick("queries", (3, 4, 1)), pick("keys", (3, 4, 6))
    q, k, v = (argument((batch, tokens, 2, 4), of) for tokens in (queries, keys, keys))
    distance = ops("sub", ops.along(0, queries, 2), ops.along(1, keys, 2))
    mask = ops.compare(distance, pick("side", ("ge", "ge", "gt", "le")), pick("offset", (0, queries - keys, 1)))
    if pick("window", (False, True)):
        mask = ops("and", mask, ops.compare(distance, "lt", 2))
    if pick("padding", (False, True)):
        mask = ops("and", mask, argument((batch, 1, 1, keys), I1))
    biases: dict[str, Callable[[], SSAValue]] = {
        "zero": lambda: ops.tensor(0, of),
        "logarithm": lambda: ops("log1p", ops.tensor(ops("abs", distance), of)),
        "gather": lambda: ops("take", argument((2, 5), of), argument(static_shape(distance), I64), axis=1),
    }
    if (bias := pick("bias", (None, *biases))) is not None:
        mask = ops("select", mask, biases[bias](), ops.tensor(pick("fill", (-math.inf, -1e4, -3e38)), element(q)))
    out = ops("attention", q, k, v, mask)
    block.erase_op(end)
    return out
