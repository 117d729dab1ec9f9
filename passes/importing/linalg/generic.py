"""Translates the structured ops that spell out their body: linalg.generic, linalg.map, linalg.reduce, and a scan."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from opfuse.dialects.locations import name_of
from opfuse.dialects.values import element, rank, splat
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.affine import Affine
from opfuse.passes.importing.linalg.arithmetic import comparison
from opfuse.passes.importing.linalg.context import Scope, Value, element_of_type, option, translates
from opfuse.passes.importing.linalg.reductions import KINDS, is_identity, over_loops
from opfuse.passes.importing.linalg.structured import Nest
from opfuse.support.elements import I1


def projection(loops: int, kept: Sequence[int]) -> AffineMap:
    return AffineMap(loops, 0, tuple(map(AffineDimExpr, kept)))


def _defining(value: SSAValue) -> tuple[str, Sequence[SSAValue]]:
    """Returns the name, without its dialect, and the operands of the op that defines a value."""
    return (name_of(value.op).partition(".")[2], value.op.operands) if isinstance(value, OpResult) else ("", ())


class _Body:
    """The region of a structured op. Each value that it yields is translated on its own, and only if it is used."""

    def __init__(self, nest: Nest, block: Block) -> None:
        self._nest, self._scope, self._block = nest, nest.scope, block
        self._yielded = block.ops.last.operands  # type: ignore[union-attr]
        if len(block.args) < len(nest.elements):  # an older linalg.map has no argument for its init
            self._accumulators: Sequence[SSAValue] = ()
        else:
            self._accumulators = block.args[-len(nest.outputs) :]
        self._scope.values.update(zip(block.args, nest.elements[: len(block.args)], strict=True))
        self._carried = set(self._accumulators)  # the values that depend on an earlier step
        for op in block.ops:
            if not self._carried.isdisjoint(op.operands):
                self._carried.update(op.results)

    def _tensor(self, value: SSAValue) -> SSAValue:
        return self._scope.tensor(self._scope.evaluate(value, self._block), element_of_type(value.type))

    def result(self, number: int) -> SSAValue:
        yielded, loops = self._yielded[number], self._nest.reduced_loops(number)
        if not loops:
            return self._nest.result(number, self._scope.evaluate(yielded, self._block))
        if (total := self._reduction(number)) is not None:
            return total
        if (position := self._position(number, loops)) is not None:
            return self._nest.result(number, position)
        raise Unsupported("its reduction is not a sum, a product, an extreme or the position of one")

    def _combination(self, number: int) -> tuple[str, list[SSAValue]]:
        """Returns the op that combines a result with new values at each step, and those values, or else ""."""
        value, accumulator = self._yielded[number], self._accumulators[number]
        name, operands = _defining(value)
        if name == "select" and set(operands[1:]) == set(comparison(operands[0])[1]) and accumulator in operands:
            predicate, (left, _) = comparison(operands[0])
            others = [each for each in operands[1:] if each not in self._carried]
            kind = "max" if (predicate[1:2] == "g") == (left is operands[1]) else "min"
            if predicate[0] == "s" and len(others) == 1:
                return f"{kind}si", others
            is_taken_if_true = predicate[:2] in ("og", "ol") and others == [operands[1]]  # and so never if it is NaN
            return (f"{kind}numf", others) if is_taken_if_true else ("", [])
        terms: list[SSAValue] = []
        while value is not accumulator:
            step, operands = _defining(value)
            carried = [each for each in operands if each in self._carried]
            if step != name or name not in KINDS or len(carried) != 1:
                return "", []
            terms += (each for each in operands if each is not carried[0])
            value = carried[0]
        return name, terms

    def _reduction(self, number: int) -> SSAValue | None:
        name, operands = _defining(self._yielded[number])
        if name == "fma" and operands[2] is self._accumulators[number] and self._carried.isdisjoint(operands[:2]):
            return self._nest.accumulated(number, "addf", [self._scope.ops("mul", *map(self._tensor, operands[:2]))])
        combiner, terms = self._combination(number)
        if not terms or (combiner in ("ori", "andi")) != (element(self._nest.init(number)) is I1):
            return None
        return self._nest.accumulated(number, combiner, list(map(self._tensor, terms)))

    def _position(self, number: int, loops: Sequence[int]) -> SSAValue | None:
        """Recognises an argmax or argmin: `select(x > best, index, position)`, where another result is the best x."""
        name, operands = _defining(self._yielded[number])
        if name != "select" or operands[2] is not self._accumulators[number] or operands[1] in self._carried:
            return None
        predicate, compared = comparison(operands[0])
        index = self._scope.evaluate(operands[1], self._block)
        while _defining(operands[1])[0] == "index_cast" and not isinstance(index, Affine):  # to a narrow integer
            operands = [operands[0], _defining(operands[1])[1][0]]
            index = self._scope.evaluate(operands[1], self._block)
        if predicate not in ("ogt", "olt", "sgt", "slt") or [index] != [Affine(0, {loop: 1}) for loop in loops]:
            return None
        for other, best in enumerate(self._accumulators):
            combiner, terms = self._combination(other)
            if len(terms) == 1 and set(compared) == {best, terms[0]}:
                kind = "max" if (predicate[1] == "g") == (compared[1] is best) else "min"
                if KINDS[combiner] == kind:
                    return self._search(kind, self._tensor(terms[0]), other, number, loops, "num" in combiner)
        return None

    def _search(
        self, kind: str, x: SSAValue, best: int, position: int, loops: Sequence[int], skips_nan: bool
    ) -> SSAValue:
        scope, start, first = self._scope, self._nest.init(best), self._nest.init(position)
        if skips_nan:
            x = scope.ops("select", scope.ops.compare(x, "eq", x), x, float("-inf" if kind == "max" else "inf"))
        found = over_loops(scope, f"arg{kind}", x, loops, element(first))
        if is_identity(start, kind) and splat(first) == 0:
            return found
        is_better = scope.ops.compare(over_loops(scope, kind, x, loops), "gt" if kind == "max" else "lt", start)
        return scope.ops("select", is_better, found, first)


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
    return scope.indices[option(op, "dim")]


@translates("tm_tensor.scan")
def _scan(scope: Scope, op: Operation, x: SSAValue, *inits: Value) -> list[Value | None]:
    """torch-mlir's cumsum and cumprod."""
    block = op.regions[0].block
    name, operands = _defining(block.ops.last.operands[0])  # type: ignore[union-attr]
    is_plain = KINDS.get(name) in ("sum", "prod") and set(operands) == set(block.args)
    if not is_plain or not option(op, "inclusive") or op.results[1].first_use:
        raise Unsupported("only an inclusive sum or product is, without its second result")
    return [scope.ops(f"cum{KINDS[name]}", x, axis=option(op, "dimension")), None]
