"""Constant arguments: splits the work that depends on them alone off a function, into a prelude that runs once.

The constants are a function's last arguments. A split replaces them by those that are still read, and then the
prelude's results. It is made twice. Before fusion, it keeps constant work out of the kernels that run at every call.
After fusion, it takes whole kernels that read only constants, whatever their results' size.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.traits import is_side_effect_free

from opfuse.dialects import opf
from opfuse.dialects.donation import is_donated
from opfuse.dialects.locations import location
from opfuse.dialects.values import element, is_tensor, static_shape
from opfuse.reference.inputs import argument_names
from opfuse.support.elements import Kind
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.text.module import Module, name_exactly, source_of

Sources = frozenset[SSAValue]  # the constant arguments that a value is computed from


@dataclass(frozen=True)
class Prelude:
    """A function of all the constants. After it the constants are those at the positions `kept`, then its results."""

    module: Module
    kept: Sequence[int]


def move_to_end(function: func.FuncOp, names: Collection[str]) -> list[str]:
    """Makes the arguments of these names the function's last, and returns their names in the new order."""
    own, block = argument_names(function), function.body.block
    for name in names:
        if name not in own:
            message = f"the constant '{name}' is not an argument of @{function.sym_name.data}"
            raise OpfuseError(f"{message}{did_you_mean(str(name), own)}", location(function))
        if is_donated(function.args[own.index(name)]):
            raise OpfuseError(f"the argument '{name}' is donated, so it cannot be a constant", location(function))
    attributes = _attributes(function)
    for name, argument in zip(own if names else (), function.args, strict=False):
        name_exactly(argument, name)  # one that has no name of its own is known by its position
        if name in names:
            attributes[_new_argument(block, argument)] = attributes[argument]
            block.erase_arg(argument)
    _update_type(function, attributes)
    return [name for name in own if name in names]


def split_before_fusion(function: func.FuncOp, first: int) -> Prelude | None:
    """Splits off what is cheaper to load than to compute in its reader. `first` is the first constant's position."""
    return _split(function, first, _is_worth_storing)


def split_after_fusion(function: func.FuncOp, first: int) -> Prelude | None:
    """Splits off every kernel that reads only constants."""
    return _split(function, first, lambda value, sources: True)


def _is_worth_storing(value: SSAValue, sources: Sources) -> bool:
    """Whether the value is a float that is no larger than the floats that it comes from, widening aside.

    That leaves to the fusing passes the decoding of quantised weights, masks, outer products and widening casts: each
    is best done in its reader.
    """

    def count(each: SSAValue) -> int:
        is_wide_float = is_tensor(each) and element(each).kind is Kind.FLOAT and element(each).bits >= 16
        return math.prod(size or 0 for size in static_shape(each)) if is_wide_float else 0

    op = value.owner
    widens = isinstance(op, opf.CastOp) and element(op.operands[0]).bits < element(value).bits
    return not widens and 0 < count(value) <= sum(map(count, sources))


def _sources(function: func.FuncOp, first: int) -> dict[SSAValue, Sources]:
    """Maps each value that no call can change to its sources, which may be none."""
    found: dict[SSAValue, Sources] = {argument: frozenset([argument]) for argument in function.args[first:]}
    for op in function.body.block.ops:
        if all(operand in found for operand in op.operands) and op.results and is_side_effect_free(op):
            found |= dict.fromkeys(op.results, frozenset().union(*(found[operand] for operand in op.operands)))
    return found


def _split(function: func.FuncOp, first: int, may_store: Callable[[SSAValue, Sources], bool]) -> Prelude | None:
    block, sources = function.body.block, _sources(function, first)
    needed: set[SSAValue] = set()
    stored: list[SSAValue] = []
    for op in reversed(block.ops):
        results = [result for result in op.results if result in needed]
        if not (op.results and sources.get(op.results[0])):
            needed.update(op.operands)
        elif not isinstance(op, opf.ViewOp) and all(is_tensor(x) and may_store(x, sources[x]) for x in results):
            stored[:0] = results
        elif results:
            needed.update(op.operands)
    if not stored:
        return None
    constants, attributes = function.args[first:], _attributes(function)
    module = _prelude_module(function, constants, stored)
    for value in stored:
        _new_argument(block, value)
    for op in reversed(list(block.ops)):
        if op.results and op.results[0] in sources and all(result.first_use is None for result in op.results):
            block.erase_op(op)
    kept = [number for number, argument in enumerate(constants) if argument.first_use is not None]
    for argument in constants:
        if argument.first_use is None:
            block.erase_arg(argument)
    _update_type(function, attributes)
    return Prelude(module, kept)


def _prelude_module(function: func.FuncOp, constants: Sequence[SSAValue], results: Sequence[SSAValue]) -> Module:
    """Returns a module whose @main computes copies of the function's `results` from its `constants`."""
    needed = set(results)
    ops: list[Operation] = []
    for op in reversed(function.body.block.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            ops.append(op)
    block = Block(arg_types=[each.type for each in constants])
    copies: dict[SSAValue, SSAValue] = dict(zip(constants, block.args, strict=True))
    for number, (constant, argument) in enumerate(copies.items()):
        name_exactly(argument, constant.name_hint or f"constant{number}")
    block.add_ops([op.clone(copies) for op in reversed(ops)])
    block.add_op(terminator := func.ReturnOp(*(copies[each] for each in results)))
    prelude = func.FuncOp("main", (block.arg_types, terminator.operand_types), Region(block))
    prelude.location = terminator.location = function.location
    parent = function.parent_op()
    assert isinstance(parent, ModuleOp)
    return Module.adopt(ModuleOp([prelude]), source_of(parent))


def _new_argument(block: Block, value: SSAValue) -> SSAValue:
    """Appends an argument that takes the value's place and name."""
    argument = block.insert_arg(value.type, len(block.args))
    value.replace_all_uses_with(argument)
    name_exactly(argument, value.name_hint if value.owner is block else f"derived{argument.index}")
    return argument


def _attributes(function: func.FuncOp) -> dict[SSAValue, Attribute]:
    listed = function.arg_attrs or [DictionaryAttr({})] * len(function.args)
    return dict(zip(function.args, listed, strict=True))


def _update_type(function: func.FuncOp, attributes: dict[SSAValue, Attribute]) -> None:
    if function.arg_attrs is not None:
        function.properties["arg_attrs"] = ArrayAttr(attributes.get(x, DictionaryAttr({})) for x in function.args)
    function.update_function_type()
