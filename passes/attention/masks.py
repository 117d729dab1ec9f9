"""Finds the keys that an attention hides, and states them in the form from which a kernel skips the most.

A select of a low fill moves from the score region to the mask region. A band of the mask becomes `causal` and `window`.
"""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.kernel.attention import KEY, MAX_TOKENS, QUERY
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import constant_array, element
from opfuse.passes.attention import expressions
from opfuse.passes.attention.expressions import FALSE, SCORE, TRUE, Expr, affine, all_of, apply, conjuncts, margin
from opfuse.passes.attention.scores import with_attributes
from opfuse.passes.attention.scoring import Scoring
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F16, Kind

_HIDING_BIAS = (
    -1e38
)  # as finfo.min of f32 or bf16: a sum with it rounds to it, unless the other term is near the range's end
_F16_HIDING_BIAS = -65504.0  # it hides a key as well, but does not swallow the score
_MODERATE = 1e20
_HIGHEST_FILL = -1e3  # the kernels skip keys that have the fill only while the scores are well above it


def _may_be_a_mask(x: SSAValue) -> bool:
    """Whether a float tensor may hold a hiding bias: it is an argument or a huge constant, or made of one by sums."""
    waiting, seen = [x], {x}
    while waiting:
        op = (x := waiting.pop()).owner
        if (contents := constant_array(x)) is not None:
            if not (abs(contents.astype(np.float64)) < _MODERATE).all():
                return True
        elif x in getattr(op, "args", ()):
            return True
        elif isinstance(op, opf.ViewOp | opf.ElementwiseOp | opf.ConcatOp):
            is_scaled = op.name in ("opf.mul", "opf.div")
            floats = {each for each in op.operands if element(each).kind is Kind.FLOAT} - seen
            seen |= floats
            waiting += [each for each in floats if not is_scaled or constant_array(each) is not None]
    return False


def _is_moderate(x: Expr) -> bool:
    """Whether a score is far from the end of its type's range, as it is unless another mask has been added to it."""
    floats = [each for each in x.walk() if each.element.kind is Kind.FLOAT]
    return not any(
        not abs(each.number) < _MODERATE
        if each.number is not None
        else each.name == "read" and KEY in each.axes and _may_be_a_mask(each.data)
        for each in floats
    )


def _shows_the_diagonal(condition: Expr, scoring: Scoring) -> bool:
    """Whether every query is sure to see the key with its own index, or the one as far from the last."""
    *_, queries, keys = scoring.domain
    query, key = expressions.index(QUERY, queries), expressions.index(KEY, keys)
    diagonals = (affine(query), affine(query) + keys - queries)
    return any(
        each.is_within(keys) and expressions.substituted(condition, {key: each.expr()}) is TRUE for each in diagonals
    )


def _where(scoring: Scoring, condition: Expr, truth: Expr, hiding_bias: float) -> Expr:
    """Returns the score where the condition has that value. A bias at or below `hiding_bias` swallows the score."""

    def known(node: Expr, operands: tuple[Expr, ...]) -> Expr | None:
        if node is condition:
            return truth
        for bias, other in (operands, operands[::-1]) if node.name in ("add", "sub") else ():
            sign = -1 if node.name == "sub" and bias is operands[1] else 1
            number = math.nan if bias.number is None else sign * bias.number
            if number == -math.inf or (number <= hiding_bias and _is_moderate(other)):
                return expressions.constant(number, node.element)
        return None

    return expressions.rewritten(scoring.score, known)


def _with_select_as_mask(scoring: Scoring) -> Scoring | None:
    """Moves one condition to the mask, if the score is one low number wherever it fails."""
    options, is_dense = scoring.options, scoring.options["layout"] == "dense"
    hides_some = scoring.mask is not TRUE or options.get("causal") or options.get("window")
    conditions = [node.operands[0] for node in scoring.score.walk() if node.name == "select"]
    for condition in dict.fromkeys(each for each in reversed(conditions) if SCORE not in each.axes):
        for hidden, shown in ((FALSE, TRUE), (TRUE, FALSE)):
            visible, bias = condition if shown is TRUE else apply("not", condition), _HIDING_BIAS
            if element(scoring.operands[0]) is F16 and not hides_some and _shows_the_diagonal(visible, scoring):
                bias = _F16_HIDING_BIAS
            fill = _where(scoring, condition, hidden, bias).number
            if fill is None or not fill <= _HIGHEST_FILL or not (is_dense or fill == -math.inf):
                continue
            if not hides_some or fill == options.get("fill", -math.inf):
                score = _where(scoring, condition, shown, -math.inf)
                return scoring.having(score, all_of([scoring.mask, visible]), fill=None if math.isinf(fill) else fill)
    return None


def without_weight(scoring: Scoring, condition: Expr, shown: Expr) -> Scoring | None:
    """Returns the attention whose weights are 0 unless the condition is `shown`, if its score hides those keys anyway.

    The two then differ only in a row with no other key, which becomes zeros.
    """
    fill = _where(scoring, condition, apply("not", shown), _HIDING_BIAS).number
    rest = _where(scoring, condition, shown, -math.inf)
    if fill is None or not (fill == -math.inf or (fill <= _HIDING_BIAS and _is_moderate(rest))):
        return None
    return scoring.having(rest, all_of([scoring.mask, condition if shown is TRUE else apply("not", condition)]))


@predicate
def fills_hidden_keys(out: SSAValue) -> bool:
    return _with_select_as_mask(Scoring.of(out)) is not None


@builder
def with_selects_as_mask(rewrite: Rewrite, out: SSAValue) -> Sequence[SSAValue]:
    scoring = Scoring.of(out)
    while (masked := _with_select_as_mask(scoring)) is not None:
        scoring = masked
    fill = scoring.options.get("fill") or -math.inf
    is_mask_alone = not scoring.options.get("causal") and not scoring.options.get("window")
    sees_a_key = is_mask_alone and _is_moderate(scoring.score) and _shows_the_diagonal(scoring.mask, scoring)
    if fill <= _HIDING_BIAS and sees_a_key:  # so the fill never has a weight
        scoring = scoring.having(fill=None)
    return with_attributes(scoring).build(rewrite)


def _reach(condition: Expr, sign: int) -> Size | None:
    """Returns n if the condition is `sign * (query - key) + n >= 0`."""
    slack = margin(condition)
    if slack is None or len(slack.terms) != 2:
        return None
    return (
        slack.offset if (slack.coefficient(QUERY).constant, slack.coefficient(KEY).constant) == (sign, -sign) else None
    )


def _with_band(scoring: Scoring) -> Scoring | None:
    """Moves the conjuncts of the mask that `causal` and `window` can say exactly into those attributes."""
    if scoring.options["layout"] != "dense" or scoring.options.get("rope_theta"):  # they would change the positions
        return None
    *_, queries, keys = scoring.domain
    offsets = {"top_left": Size.of(0), "bottom_right": Size.of(keys) - queries}
    causal, window, others = scoring.options.get("causal"), scoring.options.get("window"), []
    for part in conjuncts(scoring.mask):
        allowed = [causal] if causal else ["bottom_right"] if window else list(offsets)
        if found := next((name for name in allowed if offsets[name] == _reach(part, 1)), None):
            causal = found
        else:
            others.append(part)
    for part in list(others):
        reach = _reach(part, -1)
        width = None if reach is None or not causal else (reach + offsets[causal] + 1).constant
        if width is not None and 0 < width < MAX_TOKENS:
            window = min(width, window or width)
            others.remove(part)
    if len(others) == len(conjuncts(scoring.mask)):
        return None
    return scoring.having(mask=all_of(others), causal=causal, window=window)


@predicate
def is_causal(out: SSAValue) -> bool:
    """Whether `causal` and `window` can say the whole of the mask."""
    return (found := _with_band(Scoring.of(out))) is not None and found.mask is TRUE


@predicate
def is_partly_causal(out: SSAValue) -> bool:
    return _with_band(Scoring.of(out)) is not None


@builder
def with_causal(rewrite: Rewrite, out: SSAValue) -> Sequence[SSAValue]:
    found = _with_band(Scoring.of(out))
    assert found is not None
    return found.build(rewrite)
