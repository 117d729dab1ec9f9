"""Strings, dense constants and symbols in a program's text."""

import re

import ml_dtypes
import numpy as np
import pytest
from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.utils.mlir_lexer import MLIRLexer

import opfuse
from opfuse.dialects import symbols
from opfuse.dialects.locations import location
from opfuse.dialects.values import constant_array
from opfuse.text.module import to_text
from tests.programs import trace

ESCAPED = r"mod\C3\A8le \E6\A8\A1"


def constants(type, *literals):
    lines = [f"  %{n} = arith.constant dense<{literal}> : tensor<{type}>\n" for n, literal in enumerate(literals)]
    names, types = ", ".join(f"%{n}" for n in range(len(lines))), ", ".join([f"tensor<{type}>"] * len(lines))
    return f"func.func @main() -> ({types}) {{\n{''.join(lines)}  return {names} : {types}\n}}"


def first_op(module):
    return module.ops.first.body.block.first_op


def contents(text):
    return constant_array(first_op(opfuse.parse(text)).result)


@pytest.mark.parametrize(
    "place", ['"{}":3:4', '"{0}"("{0}":3:4)', 'callsite("{0}":3:4 at "{0}")', 'fused<"{0}">["{0}":3:4 to :9]']
)
def test_an_escaped_location_keeps_its_letters(place):
    module = opfuse.parse(f"func.func @main() {{ return loc({place.format(ESCAPED)}) }}")
    for each in (module, *(opfuse.parse(to_text(module, generic, locations=True)) for generic in (False, True))):
        assert str(location(first_op(each))) == "modèle 模:3:4"


def test_escaped_strings_stand_wherever_strings_do():
    text = f'''func.func @"{ESCAPED}"(%x: tensor<?xf32> {{opf.dims = ["{ESCAPED}"]}})
        attributes {{"my.{ESCAPED}" = ["{ESCAPED}"], my.bytes = "\\FF\\00"}} {{ return }}
        launch.source @k {{ "// {ESCAPED}" }}'''
    for generic in (False, True):
        function, source = opfuse.parse(to_text(opfuse.parse(text), generic)).ops
        assert function.sym_name.data == function.attributes["my.modèle 模"].data[0].data == "modèle 模"
        assert function.attributes["my.bytes"].data == b"\xff\x00" and source.text == "// modèle 模"


def test_a_location_need_not_be_utf8():
    module = opfuse.parse(r'func.func @main() { return loc("mod\E8le.py":3:4) }')
    assert location(first_op(module)).file == "mod\ufffdle.py"


@pytest.mark.parametrize(
    "literal, type, expected",
    [
        ("[[1.5, -2], [3e2, - 4.]]", "2x2xf32", np.array([[1.5, -2], [300, -4]], "f4")),
        ("[-0.0, 0.0]", "2xf16", np.array([-0.0, 0], "f2")),
        ("[0.0, -0.0]", "2xbf16", np.array([0, -0.0], ml_dtypes.bfloat16)),
        ("[-0.0" + ", 0.0" * 199 + "]", "200xf64", np.array([-0.0] + [0] * 199)),
        ("-0.0", "2xf32", np.array([-0.0, -0.0], "f4")),
        ("[0x7F800000, 1, 0xFF800000, 0x7FC00000]", "4xf32", np.array([np.inf, 1, -np.inf, np.nan], "f4")),
        ("0x7E00", "3xf16", np.full(3, np.nan, "f2")),
        (' // a > b, "c" ]\n [1, // [,\n 2] // end\n', "2xi32", np.array([1, 2], "i4")),
        ("7 // of each\n", "2xi64", np.array([7, 7])),
        ("[255, -128, 0x7f, -0x1, 007]", "5xi8", np.array([-1, -128, 127, -1, 7], "i1")),
        ("[9223372036854775807, -9223372036854775808]", "2xi64", np.array([2**63 - 1, -(2**63)])),
        ("[true, false, 1, 0, -1]", "5xi1", np.array([1, 0, 1, 0, 1], bool)),
        ('"0x0000803F"', "2xf32", np.ones(2, "f4")),
        ('"0x01000200"', "2xi16", np.array([1, 2], "i2")),
        ('"0x05"', "8xi1", np.array([1, 0, 1, 0, 0, 0, 0, 0], bool)),
        ('"0x01"', "3xi1", np.array([1, 0, 0], bool)),
        ('"0x0502"', "2x5xi1", np.array([[1, 0, 1, 0, 0], [0, 0, 0, 0, 1]], bool)),
        ('"0x0100FF"', "3xi1", np.array([1, 0, 1], bool)),
        ('"0xFF"', "20xi1", np.ones(20, bool)),
        ('"0x01"', "20xi1", np.ones(20, bool)),
        ("", "0x3xf32", np.ones((0, 3), "f4")),
        ("[[], []]", "2x0xf32", np.ones((2, 0), "f4")),
        ("1.0", "0xf32", np.ones(0, "f4")),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_constant_is_read_and_printed_bit_for_bit(literal, type, expected):
    text = constants(type, literal)
    for each in (text, str(opfuse.parse(text)), constants(type, literal).replace("\n", "\r\n")):
        found = contents(each)
        assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


@pytest.mark.parametrize(
    "literal, type, message, at",
    [
        ("[1, 2, 3]", "2xf32", "the type's shape [2], got 3 elements", "[1"),
        ("[[1, 2], [3]]", "2x2xf32", "shape mismatch", "[[1"),
        ("[]", "1xf32", "expected a number", ">"),
        ("[1]", "0xf32", "shape mismatch", "[1"),
        ("[1]", "f32", "shape mismatch", "[1"),
        ("[[1]]", "99999999999x0xf32", "shape mismatch", "[[1"),
        ("[1[], [2]]", "2x1xf32", "expected a comma", "[]"),
        ("[1, 2,]", "3xf32", "expected a number", "]"),
        ("[1, 2 3]", "2xf32", "expected a number, got '2 3'", "2 3"),
        ("1, 2", "2xf32", "or a list in square brackets", "1, 2"),
        ("[1, -inf]", "2xf32", "write infinity and NaN as their bits", "-inf"),
        ("[1, 1e39]", "2xf32", "1e39 does not fit in f32", "1e39"),
        ("[1, 0x7F800000]", "2xf16", "does not fit in f16", "0x7F"),
        ("[1, 256]", "2xi8", "256 does not fit in i8", "256"),
        ("[1, 2.5]", "2xi32", "expected an integer for i32", "2.5"),
        ("[1, true]", "2xi32", "expected an integer for i32", "true"),
        ("", "2xf32", "expected 2 elements", ">"),
        ('"0x0000803F00"', "1xf32", "expected 4 bytes, got 5", '"0x'),
        ('"0x05"', "20xi1", "shape mismatch", '"0x'),
        ('"zz00"', "1xi8", "hexadecimal digits", '"zz'),
        ("[1, oops]", "16777217xf32", "at most 16,777,216 elements", "tensor"),
    ],
)
def test_a_mistake_in_a_constant_has_its_place(literal, type, message, at):
    with pytest.raises(opfuse.OpfuseError, match=re.escape(message)) as caught:
        opfuse.parse(constants(type, literal))
    line, caret = str(caught.value).splitlines()[1:]
    assert line[len(caret) - 1 :].startswith(at)


def test_a_long_list_is_not_lexed_token_by_token(monkeypatch):
    tokens, lex = [], MLIRLexer.lex
    monkeypatch.setattr(MLIRLexer, "lex", lambda self: tokens.append(1) or lex(self))
    values = np.random.default_rng(0).standard_normal((5000, 4))
    assert (contents(constants("5000x4xf64", values.tolist())) == values).all() and len(tokens) < 100
    with pytest.raises(opfuse.OpfuseError, match=r":20002:1: error: expected a number, got 'oops'"):
        opfuse.parse(constants("20001xf32", "[" + "1.25,\n" * 20000 + "oops]"))


def test_cse_tells_zeros_apart_and_merges_nans():
    module = opfuse.parse(constants("2xf32", "0.0", "-0.0", "[0.0, -0.0]", "0x7FC00000", "0x7FC00000"))
    opfuse.Pipeline("cse").run(module)
    assert str(module).count("arith.constant") == 4
    module = opfuse.parse(trace(lambda ops, x: [ops.rms_norm(x, x, eps=eps) for eps in (0.0, -0.0, 0.0)], "4xf32"))
    opfuse.Pipeline("cse").run(module)
    assert str(module).count("opf.rms_norm") == 2


def calls(count):
    callees = "".join(f"func.func private @f{n}() {{ return }}\n" for n in range(count))
    return f"{callees}func.func @main() {{ {' '.join(f'func.call @f{n}() : () -> ()' for n in range(count))} return }}"


def test_verifying_calls_takes_linear_time(monkeypatch):
    looked_at, name = [], symbols._symbol_name
    monkeypatch.setattr(symbols, "_symbol_name", lambda op: looked_at.append(op) or name(op))
    monkeypatch.delattr("xdsl.traits.SymbolTable.lookup_symbol")
    opfuse.parse(calls(100))
    assert 100 <= len(looked_at) < 300


def test_a_symbol_is_found_after_the_module_changes():
    first, second, main = opfuse.parse(calls(2)).ops
    assert symbols.lookup_symbol(main, SymbolRefAttr("f0")) is first
    first.detach()
    assert symbols.lookup_symbol(main, SymbolRefAttr("f0")) is None
    second.sym_name = StringAttr("f0")
    assert [symbols.lookup_symbol(main, SymbolRefAttr(name)) for name in ("f1", "f0")] == [None, second]


def test_a_call_must_have_its_callees_type():
    with pytest.raises(opfuse.OpfuseError, match=re.escape("the type of @f0, () -> (), got () -> index")):
        opfuse.parse(calls(1).replace("() -> ()", "() -> index").replace("func.call", "%0 = func.call"))
