"""Times the kinds of work in `ordinary` at other sizes, drawn from those that models have.

The survey draws any size and layout, so few of its draws look like a model's. These all do.
"""

import math
from collections.abc import Callable, Iterator
from random import Random

import torch

from benchmarks.ordinary import F32, case
from benchmarks.versus_torch import SPEED, Case, Operand, summary, time_cases

_VOCABULARIES = (30522, 32000, 49152, 50257, 65536, 100352, 128256, 151936, 201088, 262144)
_WIDTHS = (384, 512, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 8192)
_LENGTHS = (49, 77, 128, 197, 256, 257, 384, 512, 577, 768, 1024, 1370, 1500, 2048, 4096)
_CHANNELS = (19, 21, 32, 64, 96, 128, 150, 256, 320, 512, 640, 1280)
_SIDES = (7, 14, 16, 28, 32, 56, 64, 96, 112, 128, 224)


class _Sizes(Random):
    def between(self, least: int, most: int) -> int:
        """Returns a log-uniform size, which half the time is a power of two."""
        exponent = self.uniform(math.log2(least), math.log2(most))
        return round(2 ** self.choice([exponent, round(exponent)]))

    def led(self, *shape: int, least: int = 1 << 21, most: int = 1 << 27) -> tuple[int, ...]:
        """Returns the shape after a first axis that brings it to between so many elements."""
        return max(self.between(least, most) // math.prod(shape), 1), *shape

    def images(self, *channels: int) -> tuple[int, ...]:
        return self.led(self.choice(channels), *[self.choice(_SIDES)] * 2)

    def dtype(self) -> torch.dtype:
        return self.choice([F32, torch.bfloat16, torch.bfloat16, torch.float16])


def _group_norm(draw: _Sizes) -> Case:
    shape = draw.images(128, 256, 320, 512, 640, 960, 1280)
    return case("F.silu(F.group_norm(x, 32, w, b))", draw.dtype(), x=shape, w=shape[1:2], b=shape[1:2])


def _bias(draw: _Sizes) -> Case:
    width = draw.between(16, 16384) | 1
    return case("(x + b).relu()", draw.dtype(), x=draw.led(width), b=(width,))


def _concat(draw: _Sizes) -> Case:
    widths = [draw.choice([draw.choice(_WIDTHS), draw.between(3, 500)]) for _ in range(draw.randint(2, 4))]
    rows, _ = draw.led(sum(widths))
    parts = {name: (rows, width) for name, width in zip("abcd", widths, strict=False)}
    return case(f"torch.cat([{', '.join(parts)}], 1)", draw.dtype(), **parts)


def _embedding(draw: _Sizes) -> Case:
    rows, width = draw.choice(_VOCABULARIES), draw.choice([64, 100, 128, 300, *_WIDTHS[:8]])
    ids = Operand(draw.led(width)[:1], torch.int64, bound=rows)
    return case("F.embedding(ids, table)", draw.dtype(), ids=ids, table=(rows, width))


def _product(draw: _Sizes, least_rows: int, most_rows: int) -> Case:
    m, n, k = draw.between(least_rows, most_rows), draw.choice(_WIDTHS), draw.choice(_WIDTHS)
    factor, shape = draw.choice([("w.T", (n, k)), ("w", (k, n))])
    return case(f"x @ {factor}", F32, x=(m, k), w=shape)


def _tiny_products(draw: _Sizes) -> Case:
    m, n, k = (draw.choice([4, 8, 16, 24, 32, 32, 48, 49, 64]) for _ in range(3))
    batch, _ = draw.led(m * k + k * n + m * n, most=1 << 26)
    return case("x @ w", draw.dtype(), x=(batch, m, k), w=(batch, k, n))


def _attention(draw: _Sizes, dtype: torch.dtype, size: int, heads: int, has_bias: bool = False) -> Case:
    length = draw.choice(_LENGTHS)
    batch = min(draw.led(heads, length, length, least=1 << 23, most=(1 << 34) // max(size, 128))[0], 512)
    operands = dict.fromkeys("qkv", (batch, heads, length, size))
    if has_bias:
        operands["bias"] = (*draw.choice([(batch, heads), (batch, heads), (1, heads), (batch, 1)]), length, length)
    causal = "" if has_bias else draw.choice(["", "", ", is_causal=True"])
    return case(f"F.scaled_dot_product_attention({', '.join(operands)}{causal})", dtype, **operands)


def _small_heads(draw: _Sizes, dtype: torch.dtype, has_bias: bool = False) -> Case:
    return _attention(draw, dtype, draw.choice([32, 64, 64, 64, 80, 128, 128]), draw.choice([6, 8, 12, 16]), has_bias)


KINDS: dict[str, Callable[[_Sizes], Case]] = {
    "sum": lambda draw: case("x.sum()", draw.dtype(), x=draw.led()),
    "column sums": lambda draw: case("x.sum(0)", draw.dtype(), x=draw.led(draw.between(4, 16384))),
    "middle mean": lambda draw: case(
        "x.mean(1)", draw.dtype(), x=draw.led(draw.choice(_LENGTHS), draw.choice(_WIDTHS))
    ),
    "argmax": lambda draw: case("x.argmax(-1)", draw.dtype(), x=(draw.between(1, 256), draw.choice(_VOCABULARIES))),
    "long softmax": lambda draw: case(
        f"x.{draw.choice(['log_', ''])}softmax(-1)", draw.dtype(), x=(draw.between(1, 2048), draw.choice(_VOCABULARIES))
    ),
    "short softmax": lambda draw: case("x.softmax(-1)", draw.dtype(), x=draw.led(draw.choice((10, 21, *_LENGTHS)))),
    "channel softmax": lambda draw: case("x.softmax(1)", draw.dtype(), x=draw.images(*_CHANNELS)),
    "group norm": _group_norm,
    "bias": _bias,
    "channels last": lambda draw: case(
        "x.contiguous(memory_format=torch.channels_last)", draw.dtype(), x=draw.images(3, 3, 4, *_CHANNELS)
    ),
    "concat": _concat,
    "embedding": _embedding,
    "sort": lambda draw: case("x.sort(stable=True)", draw.dtype(), x=(draw.between(1 << 16, 1 << 25),)),
    "f32 product": lambda draw: _product(draw, 32, 8192),
    "f32 product of few rows": lambda draw: _product(draw, 1, 32),
    "tiny products": _tiny_products,
    "f32 attention": lambda draw: _small_heads(draw, F32),
    "attention": lambda draw: _small_heads(draw, torch.bfloat16),
    "attention with a bias": lambda draw: _small_heads(draw, torch.bfloat16, has_bias=True),
    "attention with large heads": lambda draw: _attention(
        draw, torch.bfloat16, draw.choice([320, 384, 512, 512, 576]), draw.choice([1, 1, 2, 4])
    ),
}


def draw_cases(seed: int, draws: int) -> list[Case]:
    """Returns cases of each kind in turn."""
    kinds = list(KINDS.values())
    return [kinds[number % len(kinds)](_Sizes(f"{seed} {number}")) for number in range(draws)]


def rows(seed: int = 0, draws: int = 200) -> Iterator[dict[str, object]]:
    """Yields the mean and the worst, and then a row for each draw, the slowest first."""
    table = time_cases({str(each): each for each in draw_cases(seed, draws)})
    yield from summary(table) + sorted(table, key=lambda row: row[SPEED])
