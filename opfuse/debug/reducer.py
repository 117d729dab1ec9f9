"""Shrinks a failing program by delta debugging: it tries smaller programs, and keeps each that still fails.

Every candidate is a valid program. Where an op is cut out, its result becomes an argument with the value that it had,
so a failure that depends on the data survives the cut.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr
from xdsl.ir import Operation, SSAValue

from opfuse.dialects.values import element, is_index, is_tensor, splat
from opfuse.reference.inputs import Given, argument_names, make_arguments
from opfuse.reference.interpreter import interpret
from opfuse.rules.rewrite import is_dead
from opfuse.support.errors import OpfuseError
from opfuse.text.module import Module, copy_of, functions, name_exactly
from opfuse.text.verify import verify


@dataclass(frozen=True)
class Case:
    """A program, the name of the function that runs, and the inputs that are not left random."""

    module: Module
    entry: str
    inputs: Mapping[str, Given]

    @property
    def function(self) -> func.FuncOp:
        return next(each for each in functions(self.module) if each.sym_name.data == self.entry)

    @property
    def ops(self) -> list[Operation]:
        """The ops that may be cut. Sizes and splat constants go when their last reader does."""
        *body, _ = self.function.body.block.ops
        return [op for op in body if not _is_incidental(op)]

    @property
    def results(self) -> Sequence[SSAValue]:
        return self.function.body.block.ops.last.operands  # type: ignore[union-attr]

    def copy(self) -> "Case":
        return Case(copy_of(self.module), self.entry, self.inputs)


def _is_incidental(op: Operation) -> bool:
    if isinstance(op, arith.ConstantOp):
        return not is_tensor(op.result) or splat(op.result) is not None
    return bool(op.results) and all(map(is_index, op.results))


def _values_of(case: Case, wanted: Sequence[SSAValue]) -> list[Given]:
    """Returns what the reference computes for these values, or nothing if it cannot run the program."""
    function, terminator = case.function, case.function.body.block.ops.last
    assert terminator is not None
    results, terminator.operands = list(terminator.operands), wanted
    try:
        found = interpret(function, make_arguments(function, case.inputs))
        return [array.astype(element(value).dtype) for value, array in zip(wanted, found, strict=True)]
    except Exception:  # that may be the very failure
        return []
    finally:
        terminator.operands = results


def _tidied(case: Case, results: Sequence[SSAValue], inputs: Mapping[str, Given]) -> Case:
    """Gives the function these results, and removes the ops and arguments that they do not need."""
    function, block = case.function, case.function.body.block
    block.ops.last.operands = list(dict.fromkeys(results))  # type: ignore[union-attr]
    for op in reversed(list(block.ops)):
        if is_dead(op):
            block.erase_op(op)
    attributes = [*(function.arg_attrs or ()), *[DictionaryAttr({})] * len(block.args)]
    kept = [attributes[each.index] for each in block.args if each.first_use]
    for argument in reversed(block.args):
        if argument.first_use is None:
            block.erase_arg(argument)
    function.arg_attrs, function.res_attrs = ArrayAttr(kept) if any(each.data for each in kept) else None, None
    function.update_function_type()
    names = argument_names(function)
    return Case(case.module, case.entry, {name: value for name, value in inputs.items() if name in names})


def _without_ops(case: Case, numbers: Collection[int]) -> Case:
    """Cuts ops out. What the others read of them becomes arguments, and what only they read becomes results."""
    case = case.copy()
    block, ops = case.function.body.block, case.ops
    cut = dict.fromkeys(ops[number] for number in numbers)
    inside = {*(inner for op in cut for inner in op.walk()), block.ops.last}
    needed = [each for op in cut for each in op.results if any(use.operation not in inside for use in each.uses)]
    kept = set(ops) - set(cut)
    read = [each for op in cut for each in op.operands if each.owner in kept]
    results = [each for each in case.results if each.owner not in cut]
    results += [each for each in read if all(use.operation in inside for use in each.uses)]
    values, inputs = _values_of(case, needed) if needed else [], dict(case.inputs)
    taken = set(argument_names(case.function))
    names = (name for number in count() if (name := f"cut{number}") not in taken)
    for number, old in enumerate(needed):
        name_exactly(argument := block.insert_arg(old.type, len(block.args)), name := next(names))
        old.replace_all_uses_with(argument)
        if values:
            inputs[name] = values[number]
    block.ops.last.operands = results  # type: ignore[union-attr]
    for op in reversed(list(cut)):
        block.erase_op(op)
    return _tidied(case, results, inputs)


def _without_results(case: Case, numbers: Collection[int]) -> Case:
    case = case.copy()
    return _tidied(case, [each for number, each in enumerate(case.results) if number not in numbers], case.inputs)


def _bypassing(case: Case, number: int, position: int) -> Case:
    """Replaces an op by one of its operands. That shortens a chain, where a cut would break it."""
    case = case.copy()
    op = case.ops[number]
    op.results[0].replace_all_uses_with(op.operands[position])
    case.function.body.block.erase_op(op)
    return _tidied(case, case.results, case.inputs)


def _without_data(case: Case, numbers: Collection[int]) -> Case:
    """Leaves some arguments random, with the shapes that they have."""
    chosen = [_with_data(case)[number] for number in numbers]
    shapes = {name: getattr(case.inputs[name], "shape", ()) for name in chosen}
    return Case(case.module, case.entry, {**case.inputs, **shapes})


def _with_data(case: Case) -> list[str]:
    return [name for name, value in case.inputs.items() if not isinstance(value, int | tuple)]


class Reducer:
    """`case` is always the smallest that is known to fail."""

    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self.case, self._fails = case, fails

    def run(self) -> None:
        self._accept(partial(_without_results, self.case, ()))
        while self._shrink():
            pass
        self._remove_chunks(_without_data, lambda case: len(_with_data(case)))

    def _shrink(self) -> bool:
        before = self.case
        self._remove_chunks(_without_ops, lambda case: len(case.ops))
        self._remove_chunks(_without_results, lambda case: len(case.results))
        while any(map(self._accept, self._bypasses())):
            pass
        return self.case is not before

    def _accept(self, make: Callable[[], Case]) -> bool:
        with suppress(OpfuseError):
            verify((candidate := make()).module)
            if self._fails(candidate):
                self.case = candidate
                return True
        return False

    def _remove_chunks(self, without: Callable[[Case, range], Case], size: Callable[[Case], int]) -> None:
        """Tries to remove all the items, then each half, each quarter and so on, from the last to the first."""
        length = size(self.case)
        while length:
            stop = size(self.case)
            while stop > 0:
                self._accept(partial(without, self.case, range(max(stop - length, 0), stop)))
                stop = min(stop - length, size(self.case))
            length = min(length // 2, size(self.case))

    def _bypasses(self) -> Iterator[Callable[[], Case]]:
        for number, op in enumerate(self.case.ops):
            for position, operand in enumerate(op.operands):
                if op.result_types == (operand.type,):
                    yield partial(_bypassing, self.case, number, position)
