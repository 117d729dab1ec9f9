"""Translates the structured ops that spell out their body: linalg.generic, linalg.map and linalg.reduce."""

import math
from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, splat
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.arithmetic import is_nan
from opfuse.passes.importing.linalg.combiners import Combiners, Search
from opfuse.passes.importing.linalg.context import Scope, Value, element_of_type, option, translates
from opfuse.passes.importing.linalg.reductions import KINDS, is_identity, over_loops
from opfuse.passes.importing.linalg.structured import Nest


def projection(loops: int, kept: Sequence[int]) -> AffineMap:
    return AffineMap(loops, 0, tuple(map(AffineDimExpr, kept)))


def _is_loop_index(scope: Scope, x: SSAValue, loops: Sequence[int]) -> bool:
    """Returns whether x counts the steps of the one loop."""
    if len(loops) != 1 or scope.loops_of(x) != loops:
        return False
    while isinstance(x.owner, opf.CastOp | opf.ReshapeOp | opf.TransposeOp) and element(x).bits >= 32:
        x = x.owner.x
    return isinstance(x.owner, opf.IotaOp) and scope.ops.shape(x)[x.owner.option("axis")] == scope.extents[loops[0]]


class _Body:
    """The region of a structured op. Each value that it yields is translated on its own, and only if it is used."""

    def __init__(self, nest: Nest, block: Block) -> None:
        self._nest, self._scope, self._block = nest, nest.scope, block
        given = nest.elements[: len(block.args)]  # an older linalg.map has no argument for its init
        self._scope.values.update(zip(block.args, given, strict=True))

    def _tensor(self, value: SSAValue) -> SSAValue:
        return self._scope.tensor(self._scope.evaluate(value, self._block), element_of_type(value.type))

    def result(self, number: int) -> SSAValue:
        nest, loops = self._nest, self._nest.reduced_loops(number)
        if not loops:
            return nest.result(number, self._tensor(self._block.ops.last.operands[number]))  # type: ignore[union-attr]
        combiners = Combiners(self._block, len(nest.outputs))
        if factors := combiners.product(number):
            return nest.accumulated(number, "addf", [self._scope.ops("mul", *map(self._tensor, factors))])
        if found := combiners.combination(number):
            return nest.accumulated(number, found.combiner, list(map(self._tensor, found.terms)))
        search = combiners.search(number)
        is_plain = search and not (search.compares_indices and splat(nest.init(number)) != 0)
        if search and is_plain and _is_loop_index(self._scope, self._tensor(search.recorded), loops):
            return nest.result(number, self._position(search, nest.init(number), loops))
        raise Unsupported("its reduction is not a sum, a product, an extreme or the position of the first extreme")

    def _position(self, search: Search, default: SSAValue, loops: Sequence[int]) -> SSAValue:
        """Returns the argmax or argmin, or `default` where no element beats the extreme's init."""
        scope, kind, start = self._scope, KINDS[search.extreme.combiner], self._nest.init(search.best)
        x = self._tensor(search.extreme.terms[0])
        if search.extreme.combiner.endswith("numf"):
            x = scope.ops("select", is_nan(scope.ops, x), -math.inf if kind == "max" else math.inf, x)
        found = over_loops(scope, f"arg{kind}", x, loops, element(default))
        if is_identity(start, kind) and splat(default) == 0:
            return found
        is_better = scope.ops.compare(over_loops(scope, kind, x, loops), "gt" if kind == "max" else "lt", start)
        return scope.ops("select", is_better, found, default)


def _translate(scope: Scope, op: Operation, maps: Sequence[AffineMap], operands: Sequence[Value]) -> list[Value | None]:
    if not op.results:  # its operands are tensors, so all that it can do is assert
        return []
    body = _Body(Nest.of(scope, op, maps, operands), op.regions[0].block)
    return [body.result(result.index) if result.first_use else None for result in op.results]


@translates("linalg.generic")
def _generic(scope: Scope, op: Operation, *operands: Value) -> list[Value | None]:
    return _translate(scope, op, [each.data for each in option(op, "indexing_maps")], operands)


@translates("linalg.map")
def _map(scope: Scope, op: Operation, *operands: SSAValue) -> list[Value | None]:
    return _translate(scope, op, [AffineMap.identity(rank(operands[-1]))] * len(operands), operands)


@translates("linalg.reduce")
def _reduce(scope: Scope, op: Operation, *operands: SSAValue) -> list[Value | None]:
    loops, count = rank(operands[0]), len(operands) // 2
    kept = projection(loops, [loop for loop in range(loops) if loop not in option(op, "dimensions")])
    return _translate(scope, op, [AffineMap.identity(loops)] * count + [kept] * count, operands)


@translates("linalg.index")
def _index(scope: Scope, op: Operation) -> Value:
    return scope.indices[int(option(op, "dim"))]
