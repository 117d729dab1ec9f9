"""What the functions of `opfuse.build` are made of: creating, checking and inserting one op, and making a module."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from xdsl.builder import ImplicitBuilder
from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IndexType, LocationAttr, ModuleOp, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects import opf, values
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.implicit import outside_implicit_builder
from opfuse.dialects.locations import file_location
from opfuse.dialects.shapes import Shapes
from opfuse.rules.vocabulary import find_op, op_names
from opfuse.support.callers import at_caller, caller
from opfuse.support.elements import BY_TYPE, ELEMENTS, F32, I1, I32, Element, find_element
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.plugins import load_installed
from opfuse.text.module import Module, functions, name_exactly
from opfuse.text.parser import parse
from opfuse.text.verify import verify

Operand = SSAValue | float  # a number becomes a constant, of the element type of the tensor beside it
Size = SSAValue | int  # an `index`, or a static size


def _here() -> LocationAttr:
    return file_location(place) if (place := caller()) else UnknownLoc()


@contextmanager
def _building(name: str) -> Iterator[list[Operation]]:
    """Yields a list for new ops, and inserts them afterwards. If the block fails, the program stays as it was."""
    made: list[Operation] = []
    with at_caller(), outside_implicit_builder() as builder:
        try:
            yield made
            if builder is None and len(made) > 1:
                raise VerifyException("needs a constant, so it must be built inside an ImplicitBuilder")
        except (VerifyException, OpfuseError) as error:
            for each in reversed(made):
                each.erase()
            raise error if isinstance(error, OpfuseError) else OpfuseError(f"'{name}' {error}") from None
    for each in made:
        each.location = _here()
        if builder is not None:
            builder.insert(each)


def _element_named(name: str) -> Element:
    for each in ELEMENTS:
        if each.name == name:
            return each
    raise VerifyException(f"expected an element type among {', '.join(map(str, ELEMENTS))}, got {name!r}")


def _expect_values(operands: Sequence[object]) -> None:
    for each in operands:
        if not isinstance(each, SSAValue):
            raise VerifyException(f"expected an xDSL value, got {type(each).__name__}; constant() takes an array")
        if getattr(each.type, "element_type", None) not in BY_TYPE and not values.is_index(each):
            raise VerifyException(f"expected an index or a tensor of {', '.join(map(str, ELEMENTS))}, got {each.type}")


def _scalar(number: float, of: Element, made: list[Operation]) -> SSAValue:
    if not of.can_hold(number):
        raise VerifyException(f"expected a number that {of} can represent, got {number}")
    made.append(values.make_constant(number, values.tensor_type((), of)))
    return made[-1].results[0]


def _plain(name: str, value: Any) -> Any:
    """Returns an attribute's value in Python's own types."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple | range):
        return [_plain(name, each) for each in value]
    if not isinstance(value, int | float | str | Attribute | None):
        raise VerifyException(f"expected '{name}' to be a number, a string, a flag or a list, got {value!r}")
    return value


def op(
    name: str,
    /,
    *operands: Operand,
    type: Attribute | Sequence[Attribute] | None = None,
    element: str | None = None,
    **attributes: Any,
) -> Any:
    """Builds any op by name, a plug-in's too, and returns its result, or a tuple if it has several.

    `type` replaces the inferred result types, and `element` only the first one's element type. An attribute that is
    None or False is left out.
    """
    load_installed()
    op_class = find_op(name) if isinstance(name, str) else None
    with _building(op_class.name if op_class else name) as made:
        if op_class is None:
            raise OpfuseError(f"unknown op {name!r}{did_you_mean(str(name), op_names())}")
        _expect_values([each for each in operands if not isinstance(each, Real)])
        skipped = issubclass(op_class, opf.TableOp) and op_class.ROW.condition
        of = next((values.element(each) for each in operands[skipped:] if isinstance(each, SSAValue)), F32)
        given = [each if isinstance(each, SSAValue) else _scalar(each, of, made) for each in operands]
        attributes = {key: _plain(key, value) for key, value in attributes.items()}
        types = [type] if isinstance(type, Attribute) else type
        if types is None and element is not None:
            made.append(draft := op_class.of(given, [], **attributes))
            draft.check_operands()
            types = [values.tensor_type(draft.result_shapes(Shapes())[0], _element_named(element))]
            made.pop().erase()
        elif types is None and op_class in (opf.CastOp, opf.ReshapeOp, opf.BroadcastOp, opf.IotaOp):
            raise VerifyException("needs the `type` of its result")
        made.append(built := op_class.of(given, types, **attributes))
        built.check()
    return built.results[0] if len(built.results) == 1 else tuple(built.results)


def shaped(
    name: str, operands: Sequence[SSAValue], shape: Sequence[Size], element: str | None = None, **attributes: Any
) -> SSAValue:
    """Builds an op whose result has a given shape, in which each `index` is a `?` and an operand."""
    with _building(f"opf.{name}"):
        _expect_values(operands)
        sizes = [each for each in shape if isinstance(each, SSAValue)]
        stated: list[Any] = [None if isinstance(each, SSAValue) else _plain("shape", each) for each in shape]
        if name == "reshape" and stated.count(-1) == 1 and not sizes:
            source, others = values.static_shape(operands[0]), -math.prod(stated)
            is_static = None not in source and others > 0
            stated[stated.index(-1)] = math.prod(size or 0 for size in source) // others if is_static else None
        if not all(each is None or (isinstance(each, int) and each >= 0) for each in stated):
            raise VerifyException(f"expected sizes of 0 or more, or `index` values, got {stated}")
        type = values.tensor_type(stated, values.element(operands[0]) if element is None else _element_named(element))
    result: SSAValue = op(name, *operands, *sizes, type=type, **attributes)
    return result


def constant(contents: ArrayLike, element: str | None = None) -> SSAValue:
    """Builds an `arith.constant` from a number or an array. The element "index" makes an `index`, not a tensor.

    Without `element`, a NumPy array keeps its own type, and Python's numbers become f32, i32 or i1.
    """
    with _building("arith.constant") as made:
        try:
            array = np.asarray(contents)
        except ValueError:
            raise VerifyException("expected numbers, in rows of equal lengths") from None
        of = find_element(array.dtype)
        if of is None or (element == "index" and (array.ndim or array.dtype.kind != "i")):
            wanted = "an int" if element == "index" else f"numbers of type {', '.join(map(str, ELEMENTS))}"
            raise VerifyException(f"expected {wanted}, got {array.dtype}")
        if element is None and not isinstance(contents, np.ndarray | np.generic):
            of = {"f": F32, "i": I32, "b": I1}[array.dtype.kind]
        elif element not in (None, "index"):
            of = _element_named(str(element))
        for number in np.unique(array.astype(np.float64)).tolist() if array.dtype != of.dtype else ():
            if not of.can_hold(number):
                raise VerifyException(f"expected numbers that {of} can represent, got {number}")
        type = IndexType() if element == "index" else values.tensor_type(array.shape, of)
        made.append(values.make_constant(array, type))
    return made[0].results[0]


def dim(x: SSAValue, axis: int) -> Size:
    """Returns a size of x: an int if it is static, and otherwise the `index` of a new `tensor.dim`."""
    with _building("tensor.dim") as made:
        _expect_values([x])
        (axis,) = normalize_axes([axis], values.rank(x))
        if (size := values.static_shape(x)[axis]) is not None:
            return size
        made.append(index := values.make_constant(axis, IndexType()))
        made.append(tensor.DimOp(x, index))
    return made[-1].results[0]


def _argument(name: str, type: str | Attribute) -> tuple[Attribute, DictionaryAttr]:
    """Parses an argument's type, and any attributes after it."""
    try:
        with outside_implicit_builder():
            (function,) = functions(parse(f"func.func @main(%argument: {type}) {{\n  return\n}}"))
        (argument,) = function.args
    except (OpfuseError, ValueError) as error:
        reason = error.message if isinstance(error, OpfuseError) else "expected one type"
        raise OpfuseError(f"in the type of '{name}', {type}: {reason}") from None
    return argument.type, function.arg_attrs.data[0] if function.arg_attrs else DictionaryAttr({})


@at_caller()
def module(body: Callable[..., SSAValue | Sequence[SSAValue]], /, **types: str | Attribute) -> Module:
    """Calls `body` with a value for each keyword, and returns a module whose @main holds the ops that it built.

    Each type is an xDSL type, or is written as in a `func.func`, where `opf.dims` and `opf.donate` may follow it.
    """
    arguments = [_argument(name, type) for name, type in types.items()]
    block = Block(arg_types=[type for type, _ in arguments])
    for name, argument in zip(types, block.args, strict=True):
        name_exactly(argument, name)
    with ImplicitBuilder(block):
        returned = body(**dict(zip(types, block.args, strict=True)))
    results: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not all(isinstance(each, SSAValue) for each in results):
        raise OpfuseError(f"expected the function to return xDSL values, got {returned!r:.80}")
    with outside_implicit_builder():
        block.add_op(terminator := func.ReturnOp(*results))
        listed = ArrayAttr(each for _, each in arguments) if any(each.data for _, each in arguments) else None
        function = func.FuncOp("main", (block.arg_types, terminator.operand_types), Region(block), arg_attrs=listed)
        function.location = terminator.location = _here()
        built = Module.adopt(ModuleOp([function]), None)
    verify(built)
    return built
