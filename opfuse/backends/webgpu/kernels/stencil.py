"""Writes kernel.stencil as the body of a map, in which each point walks its own window."""

import math

from xdsl.ir import SSAValue

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.webgpu.codegen import BodyWriter, combination, function, type_of, wrapped
from opfuse.backends.webgpu.dispatch import adapter_of
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.map import plan_points
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import StencilOp, StencilSpec
from opfuse.dialects.values import element, rank

_UNROLLED_TAPS = 9


class _PrologueWriter(BodyWriter):
    """Writes the prologue as a function of an element of x, and of its coordinates `at`."""

    def bits(self, value: SSAValue) -> str:
        assert isinstance(self.region.op, StencilOp)
        name, at = f"before{self.inputs.index(value)}", (f"at[{axis}]" for axis in range(rank(self.region.op.x)))
        return f"{name}_get({name}_at({', '.join(at)}))"


def _prologue_source(op: StencilOp) -> str:
    writer = _PrologueWriter(op.prologue, op.prologue.arguments, [0], dict.fromkeys(op.prologue.given, "own"))
    head = "prologue(own: {0}, at: array<u32, {1}>) -> {0}".format(type_of(element(op.x)), rank(op.x))
    return function(head, writer.returning(op.prologue.yielded[0]))


def _tap(op: StencilOp, spelled: str, identity: str, combined: str) -> list[str]:
    """Returns the statements that fold in one tap. Its coordinates wrap, so one before the start is past the end."""
    windows, of = {each.axis: each for each in op.windows()}, element(op.x)
    at, taps = (
        ", ".join(f"{name}{axis}" if axis in windows else f"x.at{axis}" for axis in range(rank(op.x)))
        for name in ("at", "tap")
    )
    own = f"decode_{of}(image_get(image_at({at})))"
    own = f"prologue({own}, array({at}))" if op.has_prologue else own
    lines = [
        f"let is_inside = {' & '.join(f'(at{axis} < p.image.size{axis})' for axis in windows)};",
        f"let term = select({identity}, {spelled}({own}), is_inside);",
        "let a = total;",
        f"let b = term * {spelled}(decode_{of}(weights_get(weights_at({taps}))));" if op.weighted else "let b = term;",
    ]
    if op.option("kind") == "argmax":
        is_better = f"(position < 0) | is_lt_{spelled}(a, b) | (is_nan_{spelled}(b) & !is_nan_{spelled}(a))"
        lines += [f"position = select(position, number, is_inside & ({is_better}));", "number++;"]
    return [*lines, f"total = {combined};"]


def stencil_source(op: StencilOp) -> str:
    (given,), is_search = op.epilogue.given, op.option("kind") == "argmax"
    of = element(op.x if is_search else given)
    identity, combined = combination(op, of)
    lines, taps = _tap(op, type_of(of), identity, combined), 1
    for each in reversed(op.windows()):
        axis, taps = each.axis, taps * each.size
        mark = "  // unrolled" if taps <= _UNROLLED_TAPS else ""
        at = f"let at{axis} = x.at{axis} * {each.stride}u + tap{axis} * {each.dilation}u - {each.before}u;"
        lines = [
            f"for (var tap{axis} = 0u; tap{axis} < {each.size}u; tap{axis}++) {{{mark}",
            *(f"  {x}" for x in (at, *lines)),
            "}",
        ]
    start = [f"var total = {identity};", *(["var position = -1;", "var number = 0;"] if is_search else [])]
    result = "max(position, 0)" if is_search else wrapped("total", of)
    writer = BodyWriter(op.epilogue, op.epilogue.arguments, range(len(op.results)), {given: "reduced(x)"})
    parts = [
        function(f"reduced(x: Inputs) -> {type_of(element(given))}", [*start, *lines, f"return {result};"], op),
        function("body(x: Inputs) -> Outputs", writer.outputs()),
    ]
    return "\n".join([*parts, _prologue_source(op)] if op.has_prologue else parts)


def plan_stencil(plan: Plan, kernel: Kernel[StencilSpec]) -> None:
    tensors, before, shape = kernel.tensors(), kernel.spec.prologue_positions, kernel.outputs[0].shape
    views = tuple(view.broadcast(shape) for view in (*tensors[before.stop :], *kernel.outputs))
    domain = Domain(shape, views, len(tensors) - before.stop, tuple(range(len(views)))).with_axis_coordinates()
    adapter_of(plan).check_turns(16 * math.prod(each.size for each in kernel.spec.windows))
    operands = dict(zip(("image", "weights"), map(Operand, tensors[: before.start]), strict=False))
    operands |= {f"before{n}": Operand(view.broadcast(tensors[0].shape)) for n, view in enumerate(tensors[before])}
    plan_points(plan, kernel.name, kernel.source, domain, operands)


STENCIL = Family(StencilSpec, stencil_source, plan_stencil)
