"""Stores a constant weight's codes along K, once, if the checkpoint's order would take many narrow loads."""

from dataclasses import replace
from functools import lru_cache

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import for_fragments
from opfuse.backends.cuda.kernels.gemm.quantised.expansion import expanded_rows
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Patch
from opfuse.dialects.kernel.factor_spec import Node
from opfuse.support.elements import I64

_DEPTH = 32


def repacked(plan: Plan, factor: Factor) -> Factor:
    """Returns a factor with the same elements, which reads the new copy of its codes if it has one."""
    if not any(view.is_constant for view in factor.views) or (number := _scattered_codes(factor)) is None:
        return factor
    node = factor.nodes[number]
    codes = replace(factor.part(number), element=node.element).pruned()
    if not plan.are_constant(*codes.views):
        return factor
    with plan.once(*codes.views):
        rows = expanded_rows(plan, codes, node.number if node.op == "field" else 8)
    return _reading(factor, number, rows).pruned()


@lru_cache(maxsize=256)
def _scattered_codes(factor: Factor) -> int | None:
    """Returns the node that gives each element's code, if a load brings at most four of those."""
    if not factor.is_weight or factor.k % _DEPTH or factor.line_shape[-1] % 2:
        return None
    for number, node in reversed(list(enumerate(factor.nodes))):
        if node.op in ("field", "load") and node.element.bits == 8:
            codes = factor.part(number)
            if not Patch(codes, 1, 2).is_uniform() and not Patch(codes, 2, 1).is_uniform():
                decoder = for_fragments(codes, 2, [_DEPTH])
                return number if decoder and decoder.loads_per_element >= 1 / 4 else None
    return None


def _reading(factor: Factor, number: int, rows: View) -> Factor:
    """Returns the factor with that node replaced by a read of `rows`, whose bytes hold its values along K."""
    old, per_byte, added = factor.nodes[number], factor.k // rows.shape[-1], list[Node]()

    def add(node: Node) -> int:
        added.append(node)
        return len(added) - 1

    tensor = add(Node("input", rows.element, number=len(factor.inputs)))
    *lines, k = (add(Node("index", I64, number=axis)) for axis in (*factor.line_axes, factor.k_axis))
    byte = add(Node("div", I64, (k, add(Node("constant", I64, options=(str(per_byte),))))))
    new = Node("load", rows.element, (tensor, *lines, byte))
    if per_byte > 1:
        new = replace(old, operands=(add(new), k))
    moved = [replace(node, operands=tuple(each + len(added) for each in node.operands)) for node in factor.nodes]
    moved[number] = new
    return replace(factor, nodes=(*added, *moved), inputs=(*factor.inputs, rows))
