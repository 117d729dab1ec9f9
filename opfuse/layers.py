"""Runs passes on a few of a function's identical layers, and copies the outcome for the others.

It is loop rerolling and unrolling around the passes, with no loop op for them to know of:

1. Find a run of equal stretches of ops, each with arguments of its own and reading only the one before it.
2. Cut all but `KEPT` of them out, and run the passes. They see real neighbours, so they fuse across layers as usual.
3. Find two equal stretches in the outcome, a layer apart, and repeat the second.

If step 3 finds none, as when a pass has merged work from many layers, the passes run on the whole function instead.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FusedLoc, ModuleOp, NameLoc
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, Region, SSAValue, Use

from opfuse.dialects import opf
from opfuse.dialects.locations import file_location, place_of
from opfuse.dialects.shapes import NamedShapes, dimension_names
from opfuse.dialects.values import is_index, static_shape
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.support.errors import Location
from opfuse.text.bytecode import AttributeTable, NotEncodable
from opfuse.text.module import Module, clone, functions, name_exactly, source_of

KEPT = 4  # the first and the last have other neighbours, and the two between must turn out equal
_FEWEST = KEPT + 2


def run_by_layers(module: ModuleOp, run: Callable[[ModuleOp], None]) -> None:
    """Has the effect of `run` on a module of one function. `run` must keep that function's arguments and results."""
    (function,) = functions(module)
    if not _run_shortened(function, run):
        with _weights_unshared(function) as were_shared:
            is_done = were_shared and _run_shortened(function, run)
        if is_done:
            merge_equal_ops(function.body.block)
        else:
            run(module)


def _run_shortened(function: func.FuncOp, run: Callable[[ModuleOp], None]) -> bool:
    """Returns whether it has given the function the body that `run` would. Otherwise it has changed nothing."""
    try:
        layers = _find_layers(function)
    except NotEncodable:
        return False
    if layers is None:
        return False
    short = _Shortened(layers)
    run_by_layers(short.module, run)  # there may be other runs, such as a decoder's after an encoder's
    if not short.lengthen():
        return False
    function.detach_region(0)
    function.add_region(short.function.detach_region(0))
    function.update_function_type()
    return True


@contextmanager
def _weights_unshared(function: func.FuncOp) -> Iterator[bool]:
    """Gives each use of a weight that many products share an argument of its own, by which its layer is known."""

    def is_weight(use: Use) -> bool:
        if isinstance(op := use.operation, opf.TransposeOp):
            return all(map(is_weight, op.result.uses))
        return isinstance(op, opf.MatmulOp) and use.index == 1

    block, listed, originals = function.body.block, function.arg_attrs, []
    for argument in block.args:
        uses = list(argument.uses)
        if len(uses) >= _FEWEST and None not in static_shape(argument) and all(map(is_weight, uses)):
            for use in uses:
                use.operation.operands[use.index] = block.insert_arg(argument.type, len(block.args))
                originals.append(argument.index)
    if listed is not None:
        function.properties["arg_attrs"] = ArrayAttr([*listed, *[DictionaryAttr({})] * len(originals)])
    try:
        yield bool(originals)
    finally:
        block = function.body.block
        for number in reversed(originals):
            block.args[-1].replace_all_uses_with(block.args[number])
            block.erase_arg(block.args[-1])
        if listed is not None:
            function.properties["arg_attrs"] = listed
        function.update_function_type()


@dataclass
class _Stretch:
    """Consecutive ops. Two that compute the same function of their own arguments have equal `form`s."""

    ops: Sequence[Operation]
    form: Hashable
    arguments: list[SSAValue]  # that it reads, and that only nearby ops read


class _Body:
    """A function's ops, apart from its return, with each one's position and a number that equal ops share."""

    def __init__(self, function: func.FuncOp) -> None:
        self.function, self._table = function, AttributeTable()
        *self.ops, self.terminator = function.body.block.ops
        self.positions = {op: position for position, op in enumerate(self.ops)}
        numbers: dict[Hashable, int] = {}
        self.kinds = [numbers.setdefault(self._kind(op, {}), len(numbers)) for op in self.ops]
        self.span = cache(self._span)

    def _kind(self, op: Operation, inner: dict[SSAValue, int]) -> Hashable:
        table, regions = self._table, []
        for block in (block for region in op.regions for block in region.blocks):
            inner |= {each: number for number, each in enumerate(block.args, len(inner))}
            regions.append((*map(table.number, block.arg_types), *(self._kind(each, inner) for each in block.ops)))
        operands, results = tuple(map(inner.get, op._operands)), [table.number(each.type) for each in op.results]
        inner |= {each: number for number, each in enumerate(op.results, len(inner))}
        attributes = *table.named(op.properties), *table.named(op.attributes)
        return type(op), operands, attributes, *results, *(len(region.blocks) for region in op.regions), *regions

    def _span(self, value: SSAValue) -> range:
        """Returns the positions from a value's definition, or an argument's first use, to its last use."""
        at = [self.positions[use.operation] for use in value.uses if use.operation is not self.terminator]
        at += [self.positions[value.op]] if isinstance(value, OpResult) else []
        return range(min(at), max(at) + 1) if at else range(0)

    def position(self, value: SSAValue) -> int:
        return self.positions[value.op] if isinstance(value, OpResult) else -1

    def stretch(self, start: int, length: int) -> _Stretch:
        """A value that lives for less than two stretches is known by its relative position, and another by itself."""
        arguments: dict[SSAValue, int] = {}
        form: list[Hashable] = [*self.kinds[start : start + length]]
        for op in (ops := self.ops[start : start + length]):
            for value in op._operands:
                if len(self.span(value)) >= 2 * length:
                    form.append(value)
                elif isinstance(value, OpResult):
                    form.append((self.positions[value.op] - start, value.index))
                else:
                    form.append(arguments.setdefault(value, len(arguments)))
            for result in op.results:
                returns = sum(use.operation is self.terminator for use in result.uses)
                form.append((returns, len(self.span(result)) >= 2 * length and result))
        for each in arguments:
            assert isinstance(each, BlockArgument)
            attributes = self.function.arg_attrs.data[each.index].data if self.function.arg_attrs else {}
            others = {name: value for name, value in attributes.items() if name != "opf.dims"}
            form.append((self._table.number(each.type), *self._table.named(others)))
        return _Stretch(ops, tuple(form), list(arguments))


@dataclass
class _Layers:
    body: _Body
    start: int
    stretches: list[_Stretch]

    @property
    def length(self) -> int:
        return len(self.stretches[0].ops)


def _longest_streak(flags: Iterable[bool]) -> range:
    edges = np.flatnonzero(np.diff(np.asarray(flags, np.int8), prepend=0, append=0))
    return max(map(range, edges[::2].tolist(), edges[1::2].tolist()), key=len, default=range(0))


def _find_layers(function: func.FuncOp) -> _Layers | None:
    """Returns the run of layers that saves the most work, if there is one."""
    if len(function.args) < _FEWEST:
        return None
    body, latest, periods = _Body(function), dict[int, int](), set[int]()
    for position, kind in enumerate(body.kinds):
        periods.add(position - latest.setdefault(kind, position))
        latest[kind] = position
    kinds = np.array(body.kinds)
    streaks = {p: _longest_streak(kinds[p:] == kinds[:-p]) for p in periods if 0 < p <= len(kinds) // _FEWEST}
    for length in sorted(streaks, key=lambda p: (KEPT * p - len(streaks[p]), p)):
        streak = streaks[length]
        if len(streak) >= (_FEWEST - 1) * length and (layers := _layers_in(body, streak, length)) is not None:
            return layers
    return None


def _layers_in(body: _Body, streak: range, length: int) -> _Layers | None:
    """Returns the layers among ops that repeat: each op in `streak` is like the one `length` later."""
    spans = [span for each in body.function.args if len(span := body.span(each)) < 2 * length]
    inside = {position % length for span in spans if span.start in streak for position in span[1:]}
    cuts = [start for start in streak[:length] if start % length not in inside]
    if not cuts:  # every cut would part the uses of some argument
        return None
    if (layers := _layers_from(body, cuts[0], streak, length)) is not None:
        return layers
    # That cut may cross a value with sizes of its own, such as a growing cache. Try the one with the fewest `?`.
    results = [result for op in body.ops[streak.start : streak.start + 2 * length] for result in op.results]
    live = [body.span(each) for each in results if is_index(each) or None in static_shape(each)]
    narrowest = min(cuts, key=lambda cut: sum(span.start < cut + length < span.stop for span in live))
    return None if narrowest == cuts[0] else _layers_from(body, narrowest, streak, length)


def _layers_from(body: _Body, first: int, streak: range, length: int) -> _Layers | None:
    starts = range(first, streak.stop + 1, length)
    stretches = [body.stretch(start, length) for start in starts]
    names = _size_names(body.function, stretches)

    def repeats(number: int) -> bool:
        pair, ends = stretches[number : number + 2], range(starts[number], starts[number] + 3 * length, length)
        are_own = all(
            ends[at] <= body.span(each).start and body.span(each).stop <= ends[at + 1]
            for at in (0, 1)
            for each in pair[at].arguments
        )
        return are_own and pair[0].form == pair[1].form and names[number] == names[number + 1]

    equal = _longest_streak([repeats(number) for number in range(len(stretches) - 1)])
    if len(equal) + 1 < _FEWEST:
        return None
    layers = _Layers(body, starts[equal.start], stretches[equal.start : equal.stop + 1])
    return layers if layers.stretches[0].arguments and _is_steady(layers) else None


def _size_names(function: func.FuncOp, stretches: Sequence[_Stretch]) -> list[list[str | int]]:
    """Returns the `opf.dims` of each stretch's arguments, with a number for each name that no other argument has."""
    holders: dict[str, set[SSAValue]] = {}
    for argument in function.args:
        for name in dimension_names(argument):
            holders.setdefault(name, set()).add(argument)
    listed = []
    for stretch in stretches:
        names, own = [name for each in stretch.arguments for name in dimension_names(each)], set(stretch.arguments)
        listed.append([names.index(name) if name and holders[name] <= own else name for name in names])
    return listed


def _dependents(ops: Iterable[Operation], sources: Iterable[SSAValue]) -> set[SSAValue]:
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op._operands):
            found.update(op.results)
    return found


def _is_steady(layers: _Layers) -> bool:
    """Whether a pass cannot tell how deep a layer is.

    It could from a value that each layer updates with no argument of its own, such as a counter, since it may fold
    those updates. It could also from a size that grows.
    """
    before, layer, after = layers.stretches[:3]
    earlier = [result for op in before.ops for result in op.results]
    own = dict[SSAValue, SSAValue](zip((result for op in layer.ops for result in op.results), earlier, strict=True))
    carried = {each for op in after.ops for each in op._operands if each in own}
    recurring = carried & _dependents(layer.ops, earlier)
    if not recurring <= _dependents(layer.ops, layer.arguments):
        return False
    if any(map(is_index, recurring)):
        return False
    if not any(None in static_shape(each) for each in recurring):
        return True
    shapes = NamedShapes()
    for op in layers.body.ops[: layers.start + 2 * layers.length]:
        shapes.visit(op)
    return all(shapes[each] == shapes[own[each]] for each in recurring)


class _Shortened:
    """A copy of a function with only the first `KEPT` layers of a run, and with the results that those give."""

    def __init__(self, layers: _Layers) -> None:
        self._layers, body = layers, layers.body
        self._missing, cut = len(layers.stretches) - KEPT, layers.start + KEPT * layers.length
        resumed, original = cut + self._missing * layers.length, body.function
        block = Block(arg_types=original.body.block.arg_types)
        values: dict[SSAValue, SSAValue] = dict(zip(original.args, block.args, strict=True))
        for old, new in values.items():
            name_exactly(new, old.name_hint)
        block.add_ops([clone(op, values) for op in body.ops[:cut]])
        for position in range(resumed - 2 * layers.length, resumed):  # what the ops after the run can read
            if position >= cut:
                stand_in = body.ops[position - self._missing * layers.length]
                values |= zip(body.ops[position].results, map(values.__getitem__, stand_in.results), strict=True)
        block.add_ops([clone(op, values) for op in body.ops[resumed:]])
        self._results = list(body.terminator.operands)
        self._kept = [
            number
            for number, each in enumerate(self._results)
            if isinstance(each, OpResult) and not cut <= body.position(each) < resumed
        ]
        block.add_op(terminator := func.ReturnOp(*(values[self._results[number]] for number in self._kept)))
        types = block.arg_types, terminator.operand_types
        self.function = func.FuncOp(original.sym_name.data, types, Region(block), arg_attrs=original.arg_attrs)
        self.function.location, terminator.location = original.location, body.terminator.location
        parent = original.parent_op()
        assert isinstance(parent, ModuleOp)
        self.module = Module.adopt(ModuleOp([self.function]), source_of(parent))

    def lengthen(self) -> bool:
        """Puts the missing layers back after the passes have run. Returns False, and changes nothing, if it cannot."""
        (self.function,) = functions(self.module)
        try:
            body = _Body(self.function)
        except NotEncodable:
            return False
        arguments = [
            [self.function.args[each.index] for each in stretch.arguments]  # type: ignore[attr-defined]
            for stretch in self._layers.stretches
        ]
        starts = [min((body.span(x).start for x in own if body.span(x)), default=0) for own in arguments[:KEPT]]
        for layer in (2, 1):
            start, length = starts[layer], starts[layer] - starts[layer - 1]
            if 0 < length <= start <= len(body.ops) - length:
                unrolling = _Unrolling(body, start, length, arguments)
                if unrolling.is_periodic() and (results := self._sources_of_results(unrolling)) is not None:
                    unrolling.run(results, self._relocation())
                    return True
        return False

    def _sources_of_results(self, unrolling: "_Unrolling") -> list[tuple[SSAValue, int]] | None:
        """Returns each of the whole function's results as a value of this one, and the copy to take it from."""
        layers, missing = self._layers, self._missing
        given = dict(zip(self._kept, unrolling.body.terminator.operands, strict=True))
        found: dict[int, tuple[SSAValue, int]] = {}
        by_role: dict[tuple[int, int, int], dict[int, int]] = {}  # the result that each layer gives in that role
        for number, each in enumerate(self._results):
            assert isinstance(each, OpResult | BlockArgument)
            layer, offset = divmod(layers.body.position(each) - layers.start, layers.length)
            if isinstance(each, BlockArgument):
                found[number] = self.function.args[each.index], 0
            elif 0 <= layer < len(layers.stretches):
                by_role.setdefault((offset, each.index, self._results[:number].count(each)), {})[layer] = number
            elif unrolling.is_shared(given[number]) or (unrolling.side(given[number]) < 0) == (layer < 0):
                found[number] = given[number], missing
            else:
                return None
        for numbers in by_role.values():
            own = [given[numbers[layer]] for layer in range(KEPT)]
            sides = list(map(unrolling.side, own))
            if sides != sorted(sides) or sides.count(0) != 1 or not (at := sides.index(0)):
                return None
            if not unrolling.follows(own[at], own[at - 1]):
                return None
            for layer, number in numbers.items():
                copy = min(max(layer - at, 0), missing)
                found[number] = own[layer - copy], copy
        return [found[number] for number in range(len(found))]

    def _relocation(self) -> Callable[[int], dict[Location, Location]]:
        """Returns a function that maps the kept layers' places in the source to those so many layers on."""
        places = [[place_of(op.location) for op in each.ops] for each in self._layers.stretches]
        return lambda shift: {
            old: new
            for layer in range(KEPT)
            if places[layer] != places[layer + shift]
            for old, new in zip(places[layer], places[layer + shift], strict=True)
            if old and new
        }


class _Unrolling:
    """Repeats one stretch of a shortened function. `arguments` are each layer's own, in the same order."""

    def __init__(self, body: _Body, start: int, length: int, arguments: Sequence[Sequence[SSAValue]]) -> None:
        self.body, self._start, self._length, self._arguments = body, start, length, arguments
        self._roles = {each: (layer, role) for layer, own in enumerate(arguments) for role, each in enumerate(own)}
        self._varying = _dependents(body.ops, self._roles)
        self._stretch, self._later = body.ops[start : start + length], body.ops[start + length :]

    def side(self, value: SSAValue) -> int:
        """Returns -1 for a value from before the stretch, 0 for one of its own, and 1 for a later one."""
        return max(min((self.body.position(value) - self._start) // self._length, 1), -1)

    def is_shared(self, value: SSAValue) -> bool:
        return value not in self._varying

    def follows(self, value: SSAValue, earlier: SSAValue) -> bool:
        """Whether `value` is to its layer what `earlier` is to the one before."""
        if value is earlier:
            return self.is_shared(value)
        if value in self._roles:
            return self._roles.get(earlier) == (self._roles[value][0] - 1, self._roles[value][1])
        if not (isinstance(value, OpResult) and isinstance(earlier, OpResult) and value.index == earlier.index):
            return False
        return self._start - self._length <= self.body.position(value) == self.body.position(earlier) + self._length

    def is_periodic(self) -> bool:
        """Whether the stretch repeats the one before it, and no op before or after it reaches across it."""
        body, start, length = self.body, self._start, self._length
        if body.kinds[start - length : start] != body.kinds[start : start + length]:
            return False
        pairs = zip(self._stretch, body.ops[start - length : start], strict=True)
        if not all(all(map(self.follows, op._operands, earlier._operands)) for op, earlier in pairs):
            return False
        read: dict[int, list[int]] = {}  # for each role, the layers whose argument the stretch reads
        for layer, role in (self._roles[x] for op in self._stretch for x in op._operands if x in self._roles):
            read.setdefault(role, []).append(layer)
        for argument, (layer, role) in self._roles.items():
            if (span := body.span(argument)) and (
                role not in read
                or (span.start < start and layer >= max(read[role]))
                or (span.stop > start + length and layer <= min(read[role]))
            ):
                return False
        operands = (each for op in self._later for each in op._operands if isinstance(each, OpResult))
        return all(self.side(each) >= 0 or self.is_shared(each) for each in operands)

    def run(
        self, results: Sequence[tuple[SSAValue, int]], relocation: Callable[[int], dict[Location, Location]]
    ) -> None:
        """Inserts the copies, and makes the function return `results`: each a value, and the copy to take it from."""
        body, block, missing = self.body, self.body.function.body.block, len(self._arguments) - KEPT
        own = [result for op in self._stretch for result in op.results]
        earlier = [result for op in body.ops[self._start - self._length : self._start] for result in op.results]
        pairs = zip(self._stretch, body.ops[self._start - self._length :], strict=False)
        shared = {x: x for op, other in pairs for x, y in zip(op._operands, other._operands, strict=True) if x is y}
        copies: list[dict[SSAValue, SSAValue]] = [{}]
        for shift in range(1, missing + 1):
            values = {old: copies[-1].get(new, new) for old, new in zip(earlier, own, strict=True)} | shared
            values |= self._shifted_arguments(shift)
            ops = [clone(op, values) for op in self._stretch]
            _relocate(ops, relocation(shift))
            block.insert_ops_before(ops, (*self._later, body.terminator)[0])
            copies.append({each: values[each] for each in own})
        last = copies[-1] | self._shifted_arguments(missing)
        for op in self._later:
            if not last.keys().isdisjoint(op._operands):
                op.operands = [last.get(each, each) for each in op._operands]
        _relocate(self._later, relocation(missing))
        body.terminator.operands = [copies[copy].get(value, value) for value, copy in results]
        body.function.update_function_type()

    def _shifted_arguments(self, shift: int) -> dict[SSAValue, SSAValue]:
        pairs = zip(self._arguments[:KEPT], self._arguments[shift:], strict=False)
        return {old: new for olds, news in pairs for old, new in zip(olds, news, strict=True)}


def _relocate(ops: Iterable[Operation], places: dict[Location, Location]) -> None:
    """Changes the places in the ops' locations, and in those of their regions' ops."""
    done: dict[int, tuple[Attribute, Attribute]] = {}  # by id, with the original, so that no id is reused

    def moved(old: Attribute) -> Attribute:
        if id(old) not in done:
            new = old
            if isinstance(old, NameLoc):
                new = NameLoc(old.desc, moved(old.location))
            elif isinstance(old, FusedLoc) and isinstance(old.locations, ArrayAttr):
                new = FusedLoc(ArrayAttr(map(moved, old.locations)), old.metadata)
            elif (place := place_of(old)) in places:
                new = file_location(places[place])
            done[id(old)] = old, new
        return done[id(old)][1]

    for op in (inner for each in ops for inner in each.walk()) if places else ():
        op.location = moved(op.location)  # type: ignore[assignment]
