"""Builds small programs from Python functions, and holds their results to the reference."""

import re
from pathlib import Path

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import DictionaryAttr, ModuleOp
from xdsl.ir import Block, Region
from xdsl.parser import Parser

import opfuse
from opfuse.dialects.base import to_attribute, to_attributes
from opfuse.dialects.kernel import KERNEL_OPS
from opfuse.dialects.values import element, make_constant, static_shape, tensor_type
from opfuse.program import entry_function
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import defaults_in, make_arguments
from opfuse.reference.interpreter import interpret
from opfuse.rules.vocabulary import find_op
from opfuse.support.elements import ELEMENTS, element_of
from opfuse.text.module import make_context, name_exactly, to_text

ROOT = Path(__file__).parent.parent
CASES = sorted((ROOT / "tests" / "cases").glob("*/*.mlir"))
ELEMENT = {each.name: each for each in ELEMENTS}


def parse_type(text):
    return Parser(make_context(), text if text == "index" else f"tensor<{text}>").parse_type()


class Ops:
    """`ops.add(x, y)` appends an op. `to=` gives the result's element, `type=` its type, or a list of them."""

    def __init__(self, block):
        self.block = block

    def constant(self, contents, type):
        self.block.add_op(op := make_constant(contents, parse_type(type)))
        return op.result

    def __getattr__(self, name):
        op_class = find_op(name.rstrip("_"))

        def build(*operands, type=None, to=None, **attributes):
            types = type and [parse_type(each) for each in ([type] if isinstance(type, str) else type)]
            if name == "cast" and to:
                types = [tensor_type(static_shape(operands[0]), ELEMENT[to])]
            elif to:
                draft = op_class.of(operands, **attributes)
                types = [tensor_type(static_shape(draft.results[0]), ELEMENT[to])]
                draft.erase()
            self.block.add_op(op := op_class.of(operands, types, **attributes))
            return op.results[0] if len(op.results) == 1 else tuple(op.results)

        return build


def type_of(array):
    if isinstance(array, str):
        return array
    if isinstance(array, int):
        return "index"
    return "x".join([*map(str, array.shape), element_of(array).name])


def trace(body, *arguments, donate=()):
    """The text of `body(ops, ...)`. Each argument is a type such as "?x4xf32", or an array of that type."""
    block = Block(arg_types=[parse_type(type_of(each)) for each in arguments])
    for argument in block.args:
        name_exactly(argument, f"arg{argument.index}")
    results = body(Ops(block), *block.args)
    block.add_op(func.ReturnOp(*(results if isinstance(results, tuple | list) else [results])))
    flags = [DictionaryAttr(to_attributes({"opf.donate": each.index in donate})) for each in block.args]
    types = (block.arg_types, block.last_op.operand_types)
    function = func.FuncOp("main", types, Region(block), arg_attrs=to_attribute(flags) if donate else None)
    return to_text(ModuleOp([function]))


def random(type, seed=0, scale=1.0):
    """A seeded array of a static type such as "3x4xbf16"."""
    *sizes, name = type.split("x")
    shape, of = tuple(map(int, sizes)), ELEMENT[name]
    generator = np.random.default_rng([seed, *shape])
    if of.tolerance:
        return np.asarray(generator.standard_normal(shape) * scale).astype(of.dtype)
    return np.asarray(generator.integers(0, 2, shape) if name == "i1" else generator.integers(-9, 10, shape)).astype(
        of.dtype
    )


def as_tuple(returned):
    return returned if isinstance(returned, tuple) else (returned,)


def assert_matches_reference(text, arguments, results, tf32=False):
    module = opfuse.parse(text)
    function = entry_function(module)
    for result, value in zip(results, function.get_return_op().operands, strict=True):
        assert np.asarray(result).dtype == element(value).dtype
    outcome = compare(results, interpret(function, arguments, exact=True), tolerance_of(module, tf32))
    assert outcome.mismatch is None, outcome.mismatch


def default_arguments(text, seed=0):
    module = opfuse.parse(text)
    function = entry_function(module)
    return make_arguments(function, defaults_in(module.source, function), seed)


def kernels_of(text, pipeline="to-kernels"):
    module = opfuse.parse(text)
    opfuse.Pipeline(pipeline).run(module)
    names = "|".join(op.name.removeprefix("kernel.") for op in KERNEL_OPS)
    return sorted(re.findall(rf"kernel\.({names})\b", str(module)))
