"""Translates structured ops: loop nests that are given by an indexing map for each operand, and a scalar body."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap

from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element, rank
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.access import read, with_axes
from opfuse.passes.importing.linalg.arithmetic import apply, evaluate_map
from opfuse.passes.importing.linalg.context import Labels, Scope, Value
from opfuse.passes.importing.linalg.reductions import KINDS, is_identity, reduced


@dataclass
class Nest:
    """The loops of one structured op. Its operands are its inputs, and then its inits."""

    scope: Scope
    elements: list[Value]  # of each operand, at every point
    outputs: list[Labels]

    @staticmethod
    def of(outer: Scope, op: Operation, maps: Sequence[AffineMap], operands: Sequence[Value]) -> "Nest":
        if len({each.num_dims for each in maps}) != 1:
            raise ValueError
        extents = _extents(outer, maps, operands)
        # The axes follow the first result, so that only inputs need a transpose. Reduced loops keep their places.
        written = iter(order := _dimensions(maps[-len(op.results)]))
        loops = [next(written) if loop in order else loop for loop in range(len(extents))]
        scope = outer.nested([extents[loop] for loop in loops], [loops.index(loop) for loop in range(len(loops))])
        elements = [
            read(scope, x, evaluate_map(scope, map, scope.indices)) if isinstance(x, SSAValue) else x
            for x, map in zip(operands, maps, strict=True)
        ]
        outputs: list[Labels] = []
        for map in maps[-len(op.results) :]:
            is_plain = all(isinstance(each, AffineDimExpr) or each == AffineConstantExpr(0) for each in map.results)
            if not is_plain or len(set(_dimensions(map))) < len(_dimensions(map)):
                raise Unsupported(f"it scatters its result, through {map}")
            outputs.append([loops.index(e.position) if isinstance(e, AffineDimExpr) else None for e in map.results])
        return Nest(scope, elements, outputs)

    def init(self, number: int) -> SSAValue:
        """Returns the element that a result starts from."""
        value = self.elements[number - len(self.outputs)]
        assert isinstance(value, SSAValue)
        return value

    def reduced_loops(self, number: int) -> list[int]:
        loops = enumerate(self.scope.extents)
        return [loop for loop, extent in loops if loop not in self.outputs[number] and extent != 1]

    def _as_result(self, number: int, x: SSAValue) -> SSAValue:
        """Returns a value of the body with a result's axes, though not yet broadcast along them."""
        wanted, loops = self.outputs[number], self.scope.loops_of(x)
        varying = [axis for axis, loop in enumerate(wanted) if loop in loops]
        source = self.scope.sources.get(x, [x])[0]
        return with_axes(self.scope, x, wanted[min([*varying, max(len(wanted) - rank(source), 0)]) :])

    def _spread(self, number: int, x: SSAValue) -> SSAValue:
        return self.scope.ops.spread(x, [1 if e is None else self.scope.extents[e] for e in self.outputs[number]])

    def result(self, number: int, value: Value) -> SSAValue:
        """Returns a result, given its element at every point."""
        return self._spread(number, self._as_result(number, self.scope.tensor(value, element(self.init(number)))))

    def accumulated(self, number: int, combiner: str, terms: Sequence[SSAValue], is_matmul: bool = False) -> SSAValue:
        """Returns a result that starts as its init, and that an `arith` op combines with each term at every step."""
        init, loops = self.init(number), self.reduced_loops(number)
        totals = [reduced(self.scope, combiner, init, term, loops, is_matmul) for term in terms]
        return self.combined(number, combiner, totals)

    def combined(self, number: int, combiner: str, totals: Sequence[SSAValue]) -> SSAValue:
        """Returns a result, given the reductions that its init is combined with."""
        init = self.init(number)
        needs_init = not is_identity(init, KINDS[combiner]) or (
            combiner.endswith("numf") and not self.reduced_loops(number)
        )
        total, *others = (self._as_result(number, each) for each in [*totals, *[init] * needs_init])
        for other in others:
            total = apply(self.scope.ops, combiner, total, other)
        return self._spread(number, total)


def _dimensions(map: AffineMap) -> list[int]:
    return [each.position for each in map.results if isinstance(each, AffineDimExpr)]


def _extents(scope: Scope, maps: Sequence[AffineMap], operands: Sequence[Value]) -> list[Dim]:
    """Returns each loop's extent, from the operands that it indexes directly. They must agree."""
    extents: dict[int, Dim] = {}
    for map, x in reversed(list(zip(maps, operands, strict=True))):
        shape = scope.ops.shape(x) if isinstance(x, SSAValue) else ()
        for index, size in zip(map.results, shape, strict=True):
            if isinstance(index, AffineDimExpr):
                known = extents.setdefault(index.position, size)
                if isinstance(size, int) and isinstance(known, int) and size != known:
                    raise Unsupported(f"its operands give the loop d{index.position} both {size} and {known} steps")
                scope.equal.add(size, known)
                extents[index.position] = size if isinstance(size, int) else known
    return [extents[loop] for loop in range(maps[0].num_dims)]
