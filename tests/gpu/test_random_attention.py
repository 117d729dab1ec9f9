"""Random masks and biases, in the spellings that models use, are absorbed into attention and keep their values."""

import math
import os
from random import Random

import numpy as np
import pytest
from xdsl.dialects import tensor

from opfuse.dialects.values import element, make_constant, static_shape
from tests.programs import kernels_of, parse_type, random, trace

EXAMPLES = int(os.environ.get("OPFUSE_TEST_EXAMPLES", 5))
LOWEST = float(np.finfo(np.float32).min)


class Maker:
    """Builds values that broadcast to [B, H, S, T]. With `is_dynamic`, S and T are `?`."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.pick = lambda *options: self.random.choice(options)
        self.sizes = (self.pick(2, 3, 1), self.pick(2, 4, 1), self.pick(5, 12, 1, 70), self.pick(12, 5, 70, 140))
        self.is_dynamic = self.sizes[2] > 1 and self.pick(False, False, True)
        B, H, S, T = self.sizes
        types = {"q": (B, H, S, 16), "k": (B, H, 16, T), "v": (B, H, T, 16), "slopes": (H, 1, 1), "table": (9, H)}
        self.arrays = {name: random("x".join([*map(str, shape), "f32"]), seed) / 2 for name, shape in types.items()}
        self.arrays |= {"ids": random(f"{B}x{T}xi64", seed) // 6, "length": np.array(self.pick(0, 3, 40))}
        self.types = list(self.arrays.values())
        if self.is_dynamic:
            self.types[:3] = f"{B}x{H}x?x16xf32", f"{B}x{H}x16x?xf32", f"{B}x{H}x?x16xf32"

    def number(self, number, of="i64"):
        return self.ops.constant(number, of)

    def index(self, axis, of="i64"):
        is_unknown, sizes = self.is_dynamic and axis > 1, []
        if is_unknown:
            self.ops.block.add_ops(
                [at := make_constant(axis, parse_type("index")), dim := tensor.DimOp(self.given["qk"[axis - 2]], at)]
            )
            sizes = [dim.result]
        size = "?" if is_unknown else self.sizes[axis]
        line = self.ops.iota(*sizes, axis=0, type=f"{size}x{of}")
        return self.ops.reshape(line, type="x".join([str(size), *"1" * (3 - axis), of]))

    def integer(self, depth):
        ops, (B, _, _, T) = self.ops, self.sizes
        match self.pick(
            "query", "key", "distance", *(("sum", "unary", "scaled", "gathered", "viewed") if depth else ())
        ):
            case "query":
                return ops.add(
                    self.index(2), self.pick(self.number(self.pick(0, -3, T - self.sizes[2])), self.given["length"])
                )
            case "key":
                return ops.cast(self.index(3, "i32"), to="i64")
            case "distance":
                return ops.sub(self.index(2), self.index(3))
            case "sum":
                return getattr(ops, self.pick("add", "sub", "min", "max"))(
                    self.integer(depth - 1), self.integer(depth - 1)
                )
            case "unary":
                return getattr(ops, self.pick("abs", "neg"))(self.integer(depth - 1))
            case "scaled":
                return getattr(ops, self.pick("mul", "div", "rem"))(
                    self.integer(depth - 1), self.number(self.pick(2, 7, -3, 200))
                )
            case "gathered":
                flat = ops.add(
                    ops.mul(self.index(0), self.number(T)), self.pick(self.index(3), self.index(2), self.integer(0))
                )
                return ops.take(ops.reshape(ops.neg(self.given["ids"]), type=f"{B * T}xi64"), flat, axis=0)
        return self.viewed(self.integer(depth - 1))

    def viewed(self, x):
        """Returns a value of the same shape, with its elements moved."""
        ops, shape, of = self.ops, static_shape(x), element(x).name
        own, way = "x".join([*map(str, shape), of]), self.pick("reversed", "rolled", "transposed", "shifted")
        if way == "reversed" or None in shape:
            return ops.slice(x, axis=-1, step=-1) if shape[-1] != 1 and not self.is_dynamic else x
        if way == "rolled":
            return ops.concat(ops.slice(x, axis=-1, start=2), ops.slice(x, axis=-1, stop=2), axis=-1)
        if way == "transposed":
            return ops.reshape(ops.transpose(x, perm=list(reversed(range(len(shape))))), type=own)
        flat = ops.reshape(x, type=f"{math.prod(shape)}x{of}")
        return ops.reshape(
            ops.slice(ops.concat(flat, flat, axis=0), axis=0, start=1, stop=1 + math.prod(shape)), type=own
        )

    def condition(self, depth):
        ops = self.ops
        match self.pick("causal", "window", "compare", *(("and", "and", "or", "not") if depth else ())):
            case "causal":
                offset = self.number(self.pick(0, 0, self.sizes[3] - self.sizes[2], 1))
                return ops.compare(self.index(3), ops.add(self.index(2), offset), predicate="le")
            case "window":
                return ops.compare(
                    self.index(3), ops.sub(self.index(2), self.number(self.pick(3, 20, -1))), predicate="gt"
                )
            case "compare":
                return ops.compare(
                    self.integer(2), self.integer(1), predicate=self.pick("eq", "ne", "lt", "le", "gt", "ge")
                )
            case "not":
                return ops.not_(self.condition(depth - 1))
            case name:
                return getattr(ops, name)(self.condition(depth - 1), self.condition(depth - 1))

    def modified(self, scores):
        ops, real = self.ops, lambda number: self.number(number, "f32")
        fill = real(self.pick(-math.inf, LOWEST, LOWEST, -1e4))
        match self.pick("select", "add", "add", "scale", "cap", "alibi", "buckets"):
            case "select":
                return ops.select(self.condition(2), *self.pick((scores, fill), (scores, fill), (fill, scores)))
            case "add":
                return ops.add(scores, ops.select(self.condition(2), real(0), fill))
            case "scale":
                return getattr(ops, self.pick("mul", "div"))(scores, real(self.pick(1, 0.5, 2) if self.is_plain else 1))
            case "cap":
                return ops.mul(ops.tanh(ops.div(scores, real(3))), real(3))
            case "alibi":
                steps = ops.rem(self.integer(1), self.number(9))
                return ops.add(scores, ops.mul(self.given["slopes"], ops.cast(steps, to="f32")))
        roots = ops.sqrt(ops.add(ops.cast(ops.abs(self.integer(1)), to="f32"), real(0.5)))
        by_head = ops.transpose(self.given["table"], perm=[1, 0])
        flat = ops.add(ops.mul(self.index(1), self.number(9)), ops.cast(roots, to="i64"))
        return ops.add(scores, ops.take(ops.reshape(by_head, type=f"{9 * self.sizes[1]}xf32"), flat, axis=0))

    def body(self, ops, *arguments):
        self.ops, self.given = ops, dict(zip(self.arrays, arguments, strict=True))
        scores, fills = ops.matmul(self.given["q"], self.given["k"]), set()
        for _ in range(self.pick(1, 2, 3)):
            self.is_plain = (
                not fills
            )  # the sum of two fills, or a scaled one, overflows in f32 and not in the reference
            earlier, scores = scores, self.modified(scores)
            if scores.owner.name == "opf.select" or scores.owner.operands[1].owner.name == "opf.select":
                scores = earlier if fills and scores.owner.name == "opf.add" else scores
                fills.add(scores)
        peak = ops.reduce(scores, kind="max", axes=[3], keepdims=True)
        is_void = ops.compare(peak, self.number(-math.inf, "f32"), predicate="eq")
        return ops.matmul(ops.select(is_void, self.number(0, "f32"), ops.softmax(scores, axis=3)), self.given["v"])


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_random_attention(run, seed):
    maker = Maker(seed)
    text = trace(maker.body, *maker.types)
    assert set(kernels_of(text)) - {"map"} == {"attention"}
    run.check_text(text, *maker.arrays.values())
