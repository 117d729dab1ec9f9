"""opfuse.build: inferred types, locations, errors, and xDSL's builders."""

import inspect
import keyword

import numpy as np
import pytest
from xdsl.builder import Builder, ImplicitBuilder
from xdsl.dialects.builtin import TensorType, f32
from xdsl.ir import Block
from xdsl.rewriter import InsertPoint

import opfuse
from opfuse import OpfuseError, build
from opfuse.dialects import opf
from opfuse.dialects.base import signature
from opfuse.dialects.locations import location

TYPES = {"x": "tensor<?x6xf16>", "w": "tensor<6x4xf16>", "at": "tensor<3xi32>", "q": "tensor<1x?x2x8xf16>"}


@pytest.mark.parametrize("op", list(opf.OPF.operations), ids=lambda op: op.name)
def test_every_op_has_a_function_that_takes_its_attributes(op):
    name = op.name.removeprefix("opf.")
    parameters = inspect.signature(getattr(build, name + "_" * keyword.iskeyword(name))).parameters
    assert set(signature(op).attributes) <= set(parameters) or "options" in parameters


@pytest.mark.parametrize(
    "body, types",
    [
        (lambda x, w, **_: build.matmul(x, w, element="f32"), "tensor<?x4xf32>"),
        (lambda x, **_: build.select(build.compare(x, 0, predicate="gt"), 1, x), "tensor<?x6xf16>"),
        (lambda x, **_: build.cast(build.dim(x, 0), "f32"), "tensor<f32>"),
        (lambda x, **_: build.reshape(x, [-1, 2]), "tensor<?x2xf16>"),
        (lambda w, **_: build.reshape(w, np.array([-1, 8])), "tensor<3x8xf16>"),
        (lambda x, w, **_: build.broadcast(w, [build.dim(x, 0), build.dim(x, -1), 4]), "tensor<?x6x4xf16>"),
        (lambda x, **_: build.iota([2, build.dim(x, 0)], axis=1), "tensor<2x?xi32>"),
        (lambda x, w, **_: build.slice(w, axis=0, start=1, stop=build.dim(x, 0)), "tensor<?x4xf16>"),
        (lambda x, at, **_: build.take(build.concat(x, x, axis=1), at, axis=0), "tensor<3x12xf16>"),
        (lambda x, **_: build.topk(x, k=np.int64(2)), "tensor<?x2xf16>, tensor<?x2xi32>"),
        (lambda x, **_: build.reduce(x, kind="argmax", axes=(1,), keepdims=True), "tensor<?x1xi32>"),
        (lambda q, **_: build.attention(q, q, q, causal="top_left", scale=1), "tensor<1x?x2x8xf16>"),
        (lambda **_: [build.constant([1, 2]), build.constant(np.ones(2)), build.constant(1, "bf16")],
         "tensor<2xi32>, tensor<2xf64>, tensor<bf16>"),
    ],
)  # fmt: skip
def test_result_types_are_inferred(body, types):
    module = build.module(body, **TYPES)
    assert ", ".join(map(str, module.body.block.first_op.function_type.outputs)) == types
    assert str(opfuse.parse(f"{module}")) == str(module)


def test_an_op_is_located_at_its_call():
    line = inspect.currentframe().f_lineno + 1
    module = build.module(lambda x: build.relu(build.add(x, 1)), x="tensor<4xf32>")
    places = [location(op) for op in module.body.block.first_op.body.ops]
    assert {(place.file, place.line) for place in places} == {(__file__, line)}
    assert places[1].column > places[2].column


def test_arguments_keep_their_names_and_attributes():
    types = {"w_1": 'tensor<?xf32> {opf.dims = ["n"], opf.donate}', "w_2": TensorType(f32, [1])}
    program = opfuse.compile(build.module(lambda w_1, w_2: build.sub(w_1, w_2), **types), target="cpu")
    program(w_2=np.ones(1, np.float32), w_1=(donated := np.zeros(3, np.float32)))
    assert donated.tolist() == [-1] * 3


@pytest.mark.parametrize(
    "wrong, message",
    [
        (lambda x: build.matmul(x, x), "'opf.matmul' expected"),
        (lambda x: build.add(x, np.ones(3)), "expected an xDSL value, got ndarray"),
        (lambda x: build.shift_left(x, 1), "'opf.shift_left' expected operands to have integer elements"),
        (lambda x: build.op("rellu", x), "unknown op 'rellu'; did you mean 'relu'"),
        (lambda x: build.op("softmax", x, axes=0), "has no attribute 'axes'; did you mean 'axis'"),
        (lambda x: build.op("softmax", x, axis=x), "expected 'axis' to be a number"),
        (lambda x: build.op("reshape", x), "needs the `type` of its result"),
        (lambda x: build.op("relu"), "expected 1 operand"),
        (lambda x: build.cast(x, "float"), "expected an element type among"),
        (lambda x: build.reshape(x, [4, -1]), "'opf.reshape' expected"),
        (lambda x: build.broadcast(x, [-1, 3]), "expected sizes of 0 or more"),
        (lambda x: build.dim(x, 2), "expected an axis from -2 to 1"),
        (lambda x: build.constant(300, "i8"), "expected numbers that i8 can represent, got 300"),
        (lambda x: build.constant([[1], [1, 2]]), "expected numbers"),
    ],
)
def test_a_mistake_is_an_error_at_the_call_and_inserts_nothing(wrong, message):
    block = Block(arg_types=[TensorType(f32, [2, 3])])
    with ImplicitBuilder(block) as (x,), pytest.raises(OpfuseError, match=message) as raised:
        wrong(x)
    assert (raised.value.location.file, raised.value.location.line) == (__file__, wrong.__code__.co_firstlineno)
    assert not block.ops and x.first_use is None


@pytest.mark.parametrize(
    "body, type, message",
    [
        (lambda x: x, "4xf32", "in the type of 'x', 4xf32"),
        (lambda x: x, "f32", "in the type of 'x', f32: .*a tensor or an index"),
        (lambda x: None, "tensor<f32>", "expected the function to return xDSL values, got None"),
    ],
)
def test_a_wrong_module(body, type, message):
    with pytest.raises(OpfuseError, match=f"test_build.py:.*{message}"):
        build.module(body, x=type)


def test_xdsls_builders_see_each_op_once():
    block, seen = Block(arg_types=[TensorType(f32, [2])]), []
    builder = Builder(InsertPoint.at_end(block), operation_insertion_handler=[seen.append])
    y = builder.insert(build.relu(block.args[0]).owner).results[0]
    with ImplicitBuilder(builder):
        opf.TABLE_OPS["neg"].of([build.mul(y, 2)])
    assert seen == list(block.ops) and [op.name for op in seen] == ["opf.relu", "arith.constant", "opf.mul", "opf.neg"]
    with pytest.raises(OpfuseError, match="must be built inside an ImplicitBuilder"):
        build.mul(y, 2)
