"""Moves the mask operand of a `kernel.attention` into a region, which is the only form that back ends take."""

from xdsl.dialects import func
from xdsl.ir import Region, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.values import element
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I1


def to_regions(function: func.FuncOp) -> None:
    """Rewrites each attention that has a mask operand, `score_ops` or `causal_fill`."""
    for op in list(function.body.block.ops):
        if isinstance(op, kernel.AttentionOp) and ("mask" in op.extras() or op.score_ops or op.causal_fill):
            _rewrite(op)


def _rewrite(op: kernel.AttentionOp) -> None:
    rewrite, extras, options, real = Rewrite(op), op.extras(), op.options(), element(op.q).compute
    scores, masks = RegionBuilder(rewrite), RegionBuilder(rewrite)
    score = given = scores.argument(real.type, "score")

    def read(name: str) -> SSAValue:
        return scores.convert(scores.read(extras[name]), real)

    for position, name in enumerate(options.pop("score_ops", ())):
        if name == "softcap" and position:
            cap = options.pop("softcap")
            score = scores("mul", scores("tanh", scores("div", score, cap)), cap)
        elif name in ("mul", "div", "add"):
            score = scores(name, score, read(f"{'bias' if name == 'add' else 'scale'}.{position}"))
        elif name != "softcap":
            choices = (score, read(f"fill.{position}"))[:: 1 if name == "where" else -1]
            score = scores("select", scores.read(extras[f"mask.{position}"]), *choices)
    visible = None
    if "mask" in extras and element(extras["mask"]) is I1:
        visible = masks.read(extras["mask"])
    elif "mask" in extras:
        score = scores("add", score, read("mask"))
    options["fill"] = options.pop("causal_fill", options.get("fill"))
    operands = [*op.operands[:3], *(x for name, x in extras.items() if name != "mask" and "." not in name)]
    regions = []
    for body, value in ((scores, None if score is given else score), (masks, visible)):
        if value is not None:
            body.block.add_op(kernel.YieldOp.of([value], []))
            operands += body._inputs
        regions.append(Region() if value is None else Region(body.block))
    new = rewrite.insert(kernel.AttentionOp.of(operands, op.result_types, *regions, **options), op.location)
    rewrite.replace(op, new.results)
