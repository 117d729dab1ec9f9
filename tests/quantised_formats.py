"""Quantised weights of K x N in each layout, as programs on given codes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.programs import ELEMENT

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


class Format(NamedTuple):
    types: Callable  # of the stored tensors, from n, k and the element
    decode: Callable  # from ops, n, k, the element and those tensors

    def stored(self, n, k, element="bf16", seed=0):
        return [codes(type, seed + number, k) for number, type in enumerate(self.types(n, k, element))]


def codes(type, seed=0, k=1):
    """Random words, finite FP8 codes, or positive scales. A type may end in ":low:high" for a range of integers."""
    type, *bounds = type.split(":")
    *sizes, name = type.split("x")
    shape, of, generator = tuple(map(int, sizes)), ELEMENT[name], np.random.default_rng(seed)
    if of.is_fp8:
        return of.stored(generator.standard_normal(shape, np.float32) * 4)
    if of.tolerance:
        return of.stored(generator.uniform(0.05, 0.25, shape) / k**0.5)
    low, high = map(int, bounds) if bounds else (np.iinfo(of.dtype).min, np.iinfo(of.dtype).max)
    return generator.integers(low, high, shape, of.dtype, endpoint=True)


def blocks(size, block):
    return -(-size // block)


def turned(ops, x):
    return ops.transpose(x, perm=[1, 0])


def reordered(ops, x, shape, order, result):
    """The codes, viewed in one shape, transposed, and viewed in another."""
    x = ops.transpose(ops.reshape(x, type="x".join(map(str, [*shape, "ui8"]))), perm=order)
    return ops.reshape(x, type="x".join(map(str, [*result, "ui8"])))


def _symmetric(ops, n, k, of, words, scales):
    fields = ops.unpack(words, bits=4, axis=1)
    return turned(ops, ops.dequantize(fields, scales, ops.constant(8, "ui8"), block=[1, 128], to=of))


def _asymmetric(ops, n, k, of, words, scales, zeros):
    fields, zeros = ops.unpack(words, bits=4, axis=1), ops.unpack(zeros, bits=4, axis=0)
    return turned(ops, ops.dequantize(fields, scales, zeros, block=[1, 128], to=of))


def _gptq(ops, n, k, of, words, scales, zeros):
    zeros = ops.add(ops.unpack(zeros, bits=4, axis=1), ops.constant(1, "ui8"))
    return ops.dequantize(ops.unpack(words, bits=4, axis=0), scales, zeros, block=[128, 1], to=of)


def _awq(ops, n, k, of, words, scales, zeros):
    def columns(x, rows):
        return reordered(ops, ops.unpack(x, bits=4, axis=1), [rows, n // 8, 2, 4], [0, 1, 3, 2], [rows, n])

    return ops.dequantize(columns(words, k), scales, columns(zeros, blocks(k, 128)), block=[128, 1], to=of)


def _tinygemm(ops, n, k, of, words, pairs):
    fields = reordered(
        ops, ops.unpack(words, bits=4, axis=3), [n // 8, k // 128, 8, 4, 4, 2, 4], [0, 2, 1, 4, 6, 3, 5], [n, k]
    )
    scales, offsets = (
        ops.reshape(ops.slice(pairs, axis=2, start=i, stop=i + 1), type=f"{k // 128}x{n}x{of}") for i in (0, 1)
    )
    scaled = ops.dequantize(turned(ops, fields), scales, ops.constant(8, "ui8"), block=[128, 1], to=of)
    grouped = ops.reshape(scaled, type=f"{k // 128}x128x{n}x{of}")
    return ops.reshape(ops.add(grouped, ops.reshape(offsets, type=f"{k // 128}x1x{n}x{of}")), type=f"{k}x{n}x{of}")


def _mxfp4(ops, n, k, of, pairs, exponents):
    values = ops.take(ops.constant(np.array(FP4), f"16x{of}"), ops.unpack(pairs, bits=4, axis=1), axis=0)
    powers = ops.constant(np.array([*2.0 ** np.arange(-127, 128), np.nan]), "256xf32")
    return turned(ops, ops.dequantize(values, ops.take(powers, exponents, axis=0), block=[1, 32], to=of))


def _table(ops, n, k, of, pairs, scales, table):
    values = ops.take(table, ops.unpack(pairs, bits=4, axis=1), axis=0)
    return turned(ops, ops.dequantize(values, scales, block=[1, 64], to=of))


def _two_bits(ops, n, k, of, words, scales):
    return turned(ops, ops.dequantize(ops.unpack(words, bits=2, axis=1, signed=True), scales, block=[1, 16], to=of))


def _bytes(element, rows, columns, scale=None):
    def types(n, k, of):
        return f"{n}x{k}x{element}", f"{blocks(n, rows or n)}x{blocks(k, columns or k)}x{scale or of}"

    return Format(types, lambda ops, n, k, of, q, s: turned(ops, ops.dequantize(q, s, block=[rows, columns], to=of)))


FORMATS = {
    "int4": Format(lambda n, k, of: (f"{n}x{k // 8}xi32", f"{n}x{blocks(k, 128)}x{of}"), _symmetric),
    "int4_zeros": Format(
        lambda n, k, of: (f"{n}x{k // 8}xi32", f"{n}x{blocks(k, 128)}x{of}", f"{n // 8}x{blocks(k, 128)}xi32"),
        _asymmetric,
    ),
    "gptq": Format(
        lambda n, k, of: (f"{k // 8}x{n}xi32", f"{blocks(k, 128)}x{n}x{of}", f"{blocks(k, 128)}x{n // 8}xi32"), _gptq
    ),
    "awq": Format(
        lambda n, k, of: (f"{k}x{n // 8}xi32", f"{blocks(k, 128)}x{n}x{of}", f"{blocks(k, 128)}x{n // 8}xi32"), _awq
    ),
    "tinygemm": Format(lambda n, k, of: (f"{n // 8}x{k // 128}x32x4xi32", f"{k // 128}x{n}x2x{of}"), _tinygemm),
    "mxfp4": Format(lambda n, k, of: (f"{n}x{k // 2}xui8", f"{n}x{blocks(k, 32)}xui8:118:122"), _mxfp4),
    "nf4": Format(lambda n, k, of: (f"{n}x{k // 2}xui8", f"{n}x{blocks(k, 64)}xf32", "16xf32"), _table),
    "int2": Format(lambda n, k, of: (f"{n}x{k // 4}xi8", f"{n}x{blocks(k, 16)}x{of}"), _two_bits),
    "int8": _bytes("i8", 1, 0),
    "int8_columns": Format(
        lambda n, k, of: (f"{k}x{n}xi8", f"1x{n}x{of}"),
        lambda ops, n, k, of, q, s: ops.dequantize(q, s, block=[0, 1], to=of),
    ),
    "int8_groups": _bytes("i8", 1, 64),
    "int8_blocks": _bytes("i8", 128, 128, "f32"),
    "fp8": _bytes("f8E4M3FN", 1, 0, "f32"),
    "fp8_blocks": _bytes("f8E4M3FN", 128, 128, "f32"),
    "e5m2": _bytes("f8E5M2", 0, 0, "f32"),
}


def linear(name, m, n, k, element="bf16", codes_of_a=None, block=0):
    """The body and argument types of a layer with a bias and a residual. With `codes_of_a`, A is quantised too."""
    of_a = [f"{m}x{k}x{codes_of_a}", f"{m}x{blocks(k, block or k)}xf32"] if codes_of_a else [f"{m}x{k}x{element}"]

    def body(ops, bias, residual, *rest):
        x = ops.dequantize(*rest[:2], block=[1, block], to=element) if codes_of_a else rest[0]
        weight = FORMATS[name].decode(ops, n, k, element, *rest[len(of_a) :])
        return ops.add(ops.add(ops.matmul(x, weight), bias), residual)

    return body, [f"{n}x{element}", f"{m}x{n}x{element}", *of_a, *FORMATS[name].types(n, k, element)]


def experts(name, tokens, picks, groups, n, k, is_gated=True, codes_of_a=None):
    """The body and argument types of a grouped product on gathered rows. If gated, it has two halves of n / 2."""
    of_a = [f"{tokens}x{k}x{codes_of_a}", f"{tokens}x{blocks(k, 128)}xf32"] if codes_of_a else [f"{tokens}x{k}xbf16"]

    def body(ops, order, offsets, *rest):
        x = ops.dequantize(*rest[:2], block=[1, 128], to="bf16") if codes_of_a else rest[0]
        stacked = turned(ops, FORMATS[name].decode(ops, groups * n, k, "bf16", *rest[len(of_a) :]))
        weights = ops.transpose(ops.reshape(stacked, type=f"{groups}x{n}x{k}xbf16"), perm=[0, 2, 1])
        rows = ops.take(x, ops.div(order, ops.constant(picks, "i32")), axis=0) if picks > 1 else x
        y = ops.grouped_matmul(rows, weights, offsets)
        if not is_gated:
            return y
        return ops.mul(ops.silu(ops.slice(y, axis=1, stop=n // 2)), ops.slice(y, axis=1, start=n // 2))

    return body, [f"{tokens * picks}xi32", f"{groups + 1}xi32", *of_a, *FORMATS[name].types(groups * n, k, "bf16")]
