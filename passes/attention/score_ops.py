"""Turns the scales, biases and selects of a spelled-out attention into the options of an attention op.

They keep their order, and a select stays a select. Three forms are simplified, because the kernels are faster for them:
a moderate constant scale becomes `scale`, a causal select becomes `causal`, and a lone mask or bias becomes the mask.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, static_shape, tensor_type
from opfuse.passes.attention.attention_masks import boolean_mask, hides_later_keys, without_broadcast
from opfuse.rules.predicates import constant_number
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import predicate
from opfuse.support.elements import F32, F64

_F32_MAX = float.fromhex("0x1.fffffep127")
_MAX_CAUSAL_FILL = -1e3  # the kernels skip keys with the causal fill quickly only while the scores are well above it


@dataclass(frozen=True)
class _ScoreOp:
    name: str  # one of kernel.attention's SCORE_OPS
    tensor: SSAValue | None = None  # a mask or a bias
    scalar: SSAValue | float | None = None  # a scale or a fill; a float if it is constant

    @property
    def is_select(self) -> bool:
        return self.name in ("where", "masked_fill")

    @property
    def is_boolean_mask(self) -> bool:
        return self.is_select and self.scalar == -math.inf


@predicate
def is_one_number(*values: SSAValue | None) -> bool:
    """Whether each value repeats one number, which may be known only at run time."""
    given = (without_broadcast(x) for x in values if x is not None)
    return all(constant_number(x) is not None or set(static_shape(x)) <= {1} for x in given)


@predicate
def fits_compute_type(q: SSAValue, *scalars: SSAValue | None) -> bool:
    """Whether each scalar keeps its range in the type of the kernel's scores: f64 for an f64 q, and otherwise f32."""
    numbers = (constant_number(x) for x in scalars if x is not None and element(x) is F64 and element(q) is not F64)
    return all(x is not None and (x == 0 or math.isinf(x) or 1 / _F32_MAX <= abs(x) <= _F32_MAX) for x in numbers)


def _scalar(x: SSAValue) -> SSAValue | float:
    number = constant_number(x)
    return without_broadcast(x) if number is None else float(number)


def _score_op(before: SSAValue, after: SSAValue) -> _ScoreOp | None:
    """Returns the op that takes the scores from `before` to `after`, or None for a cast, a view or no op at all."""
    op = after.owner
    if after is before or not isinstance(op, opf.TableOp):
        return None
    if before not in op.operands:
        return _ScoreOp("softcap")  # the only step that is made of several ops
    if op.ROW.name == "select":
        mask, if_true, if_false = op.operands
        while isinstance(mask.owner, opf.TABLE_OPS["not"]):
            mask, if_true, if_false = mask.owner.operands[0], if_false, if_true
        name, fill = ("where", if_false) if if_true is before else ("masked_fill", if_true)
        return _ScoreOp(name, mask, _scalar(fill))
    other = op.operands[op.operands[0] is before]
    return _ScoreOp("add", other) if op.ROW.name == "add" else _ScoreOp(op.ROW.name, scalar=_scalar(other))


@dataclass
class ScoreOps:
    """What is done to q @ k before the softmax: first `scale`, then `ops` in order, and last the causal mask."""

    scale: float
    ops: list[_ScoreOp]
    softcap: float | None
    causal_fill: float | None = None  # None if there is no causal mask

    @staticmethod
    def of(chain: Sequence[SSAValue], scale: float, softcap: float | None) -> "ScoreOps":
        """Reads the ops between the successive values of the scores."""
        found = ScoreOps(scale, [op for pair in pairwise(chain) if (op := _score_op(*pair))], softcap)
        found._fold_constant_scale()
        found._find_causal_mask()
        return found

    def _fold_constant_scale(self) -> None:
        """Merges a constant factor or divisor into `scale`, and scales the fills before it, unless either overflows."""
        position, op = next(((i, op) for i, op in enumerate(self.ops) if not op.is_select), (0, None))
        if op is None or op.name not in ("mul", "div") or not isinstance(op.scalar, float) or op.scalar == 0:
            return
        factor = op.scalar if op.name == "mul" else 1 / op.scalar
        selects = []
        for select in self.ops[:position]:
            if not isinstance(fill := select.scalar, float) or (math.isfinite(fill) and abs(fill * factor) > _F32_MAX):
                return
            selects.append(replace(select, scalar=fill * factor))
        if 1e-20 < abs(self.scale * factor) < 1e20:
            self.scale *= factor
            self.ops[: position + 1] = selects

    def _find_causal_mask(self) -> None:
        """Replaces a causal select by `causal_fill`, if the ops after it leave its fill as it is."""
        for position, op in enumerate(self.ops):
            if not op.is_select or not isinstance(op.scalar, float) or not op.scalar <= _MAX_CAUSAL_FILL:
                continue
            keeps_fill = all(
                (later.is_select and later.scalar == op.scalar) or (later.name == "add" and op.is_boolean_mask)
                for later in self.ops[position + 1 :]
            )
            if keeps_fill and op.tensor is not None and hides_later_keys(op.tensor, op.name == "where"):
                self.causal_fill = op.scalar
                del self.ops[position]
                return

    def build(self, rewrite: Rewrite, place: Callable[[SSAValue], SSAValue]) -> tuple[list[SSAValue], dict[str, Any]]:
        """Returns the attention's operands after v, and its attributes.

        These include `layout` if only kernel.attention can express the ops. `place` arranges a mask as [B, H, S, T].
        """
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        if self.causal_fill is not None:
            options["causal"] = "top_left"
        if self.causal_fill not in (None, -math.inf):
            options |= {"layout": "dense", "causal_fill": self.causal_fill}
        match self.ops[bool(self.ops) and self.ops[0].name == "softcap" :]:
            case []:
                return [], options
            case [_ScoreOp("add", SSAValue() as bias)]:
                return [place(bias)], options
            case [_ScoreOp(name, SSAValue() as condition) as op] if op.is_boolean_mask:
                return [place(boolean_mask(rewrite, condition, name == "where"))], options
        operands = []
        for op in self.ops:
            if op.tensor is not None:
                operands.append(place(op.tensor))
            if isinstance(op.scalar, float):
                of = F64 if element(rewrite.root.results[0]) is F64 else F32
                operands.append(rewrite.constant(op.scalar, tensor_type((), of)))
            elif op.scalar is not None:
                operands.append(rewrite.reshape(op.scalar, ()))
        return operands, options | {"layout": "dense", "score_ops": [op.name for op in self.ops]}
