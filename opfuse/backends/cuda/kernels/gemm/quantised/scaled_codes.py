"""Recognises a factor that is 8-bit codes times scales, which tensor cores can multiply before the scales apply."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Field, Patch
from opfuse.dialects.kernel.factor_spec import Node
from opfuse.support.elements import F32, I8, I64, Kind

BLOCK = 128  # of K, over which a scale may not change
_Sum = Counter[Hashable]  # coefficients of: 1, which is None; a coordinate, which is its axis; and other terms


@dataclass(frozen=True)
class ScaledCodes:
    codes: Factor
    scale: Factor  # with one element for each block of K
    scales: tuple[int, ...]  # the nodes whose product that is

    @property
    def is_scaled(self) -> bool:
        return bool(self.scales)

    @property
    def view(self) -> View | None:
        """The codes where they are stored, if strides can describe that."""
        return _loaded_view(self.codes)

    @property
    def scale_view(self) -> View | None:
        """The same for the scales, if they are floats that are loaded and no more."""
        if len(self.scales) != 1:
            return None
        (number,), nodes = self.scales, self.scale.nodes
        while nodes[number].op == "convert":
            (number,) = nodes[number].operands
        is_load = nodes[number].op == "load" and all(
            x.element.compute is F32 for x in (nodes[number], nodes[self.scales[0]])
        )
        return _loaded_view(self.scale.part(number)) if is_load else None

    @property
    def lines_to_a_scale(self) -> int:
        """The largest power of two, up to 256, of which each aligned run of lines shares its scales."""
        return _lines_to_a_scale(self.scale)


def _loaded_view(factor: Factor) -> View | None:
    """Returns the elements that the factor's last node loads, if they are in bounds and strides can describe them."""
    load = factor.nodes[-1]
    stored = factor.inputs[factor.nodes[load.operands[0]].number]
    assert isinstance(stored, View)
    sums = _as_sums(factor.nodes)
    offset = _combined(*zip(stored.strides, (sums[each] for each in load.operands[1:]), strict=True))
    axes: list[Hashable] = list(range(len(factor.shape)))
    if factor.k_step > 1:
        (axes[factor.k_axis],) = _quotient(_Sum({factor.k_axis: 1}), factor.k_step)
    patch = Patch(factor, 1, 1)
    is_inside = isinstance(patch.elements[0][0], Field) and all(each.is_inside for each in patch.fetches)
    if not is_inside or not set(offset) <= {None, *axes}:
        return None
    strides = tuple(offset[axis] for axis in axes)
    return replace(stored, shape=factor.shape, strides=strides, offset=stored.offset + offset[None])


@lru_cache(maxsize=256)
def _lines_to_a_scale(scale: Factor) -> int:
    def is_shared(lines: int) -> bool:
        return Patch(scale, lines, 1).is_uniform()

    return next(lines for lines in (256, 128, 64, 32, 16, 1) if is_shared(lines))


@lru_cache(maxsize=256)
def scaled_codes(factor: Factor) -> ScaledCodes | None:
    """Returns the factor as codes and a scale for each block of K, if it has that form. Roundings are dropped."""
    nodes = list(factor.nodes)

    def split(number: int) -> tuple[int, list[int]] | None:
        node = nodes[number]
        if node.op == "load" and (node.element.is_fp8 or node.element is I8):
            return number, []
        if node.element.kind is not Kind.FLOAT or node.element.is_fp8:
            return None
        if node.op in ("convert", "cast"):
            return split(node.operands[0])
        for codes, scale in (node.operands, node.operands[::-1]) if node.op == "mul" else ():
            if (found := split(codes)) and Patch(factor.part(scale), 1, BLOCK).is_uniform():
                return found[0], [*found[1], scale]
        return None

    if factor.element.compute is not F32 or not (found := split(len(nodes) - 1)):
        return None
    load, scales = found
    nodes.append(Node("constant", F32, options=("1.0",)))
    for number in scales:
        nodes += [Node("convert", F32, (number,)), Node("mul", F32, (len(nodes) - 1, len(nodes)))]
    codes = replace(factor.part(load), element=nodes[load].element)
    shape = tuple(ceil_div(size, BLOCK) if axis == factor.k_axis else size for axis, size in enumerate(factor.shape))
    scale = replace(factor, nodes=tuple(nodes), shape=shape, element=F32, operand=None, k_step=BLOCK)
    return ScaledCodes(codes, scale, tuple(scales))


def _combined(*terms: tuple[int, _Sum]) -> _Sum:
    total = _Sum()
    for factor, each in terms:
        total.update({key: factor * coefficient for key, coefficient in each.items()})
    return _Sum({key: coefficient for key, coefficient in total.items() if coefficient})


def _quotient(x: _Sum, divisor: int) -> _Sum:
    match list(x.items()):
        case [(("div", inner, int(earlier)), 1)]:
            return _Sum({("div", inner, earlier * divisor): 1})
    return _Sum({("div", frozenset(x.items()), divisor): 1})


def _as_sums(nodes: Sequence[Node]) -> list[_Sum]:
    """Returns each node as a sum. A remainder is written by its quotient, so that the terms of a reshape cancel."""
    sums: list[_Sum] = []
    for number, node in enumerate(nodes):
        operands = [sums[each] for each in node.operands]
        constants = [each[None] if set(each) <= {None} else None for each in operands]
        match node.op if node.element is I64 else "", constants:
            case "index", _:
                sums.append(_Sum({node.number: 1}))
            case "constant", _:
                sums.append(_Sum({None: int(node.options[0])}))
            case "add" | "sub", _:
                sums.append(_combined((1, operands[0]), (1 if node.op == "add" else -1, operands[1])))
            case ("mul", [_, int(factor)]) | ("mul", [int(factor), _]):
                sums.append(_combined((factor, operands[constants[1] is None])))
            case "div", [_, int(divisor)] if divisor > 0:
                sums.append(_quotient(operands[0], divisor))
            case "rem", [_, int(divisor)] if divisor > 0:
                sums.append(_combined((1, operands[0]), (-divisor, _quotient(operands[0], divisor))))
            case _:
                sums.append(_Sum({("node", number): 1}))
    return sums
