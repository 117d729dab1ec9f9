"""The random choices from which an operation of the survey is written."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

import torch

from benchmarks.versus_torch import Operand

_T = TypeVar("_T")


class Draw:
    """Makes random choices, and collects the operands of one case."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self.operands: dict[str, Operand] = {}

    def one(self, *options: _T) -> _T:
        return self._random.choice(options)

    def near(self, size: float) -> int:
        """Returns the size as it is, as a multiple of 8 or 64, or as a power of two, as real sizes often are."""
        step = self.one(1, 8, 64, 2 ** int(math.log2(size)))
        return round(size / step) * step or round(size)

    def size(self, least: int, most: int) -> int:
        """Returns a size that is drawn log-uniformly."""
        return min(max(self.near(least * (most / least) ** self._random.random()), least), most)

    def axis(self, x: torch.Tensor) -> int:
        """Returns an axis of x, most often the last."""
        return self.one(x.ndim - 1, self._random.randrange(x.ndim))

    def axes(self, x: torch.Tensor) -> list[int]:
        return self.one([self.axis(x)], sorted(self._random.sample(range(x.ndim), self._random.randint(1, x.ndim))))

    def permutation(self, rank: int) -> tuple[int, ...]:
        return tuple(self._random.sample(range(rank), rank))

    def operand(self, shape: Sequence[int], dtype: torch.dtype, name: str = "", **options: Any) -> str:
        """Adds an operand, and returns its name. One in five is permuted in memory, and one in ten is a slice."""
        name, order = name or "abcdefghijklmnop"[len(self.operands) - 1], self.permutation(len(shape))
        if self._random.random() < 0.2 and list(order) != sorted(order):
            options["order"] = order
        if self._random.random() < 0.1 and shape:
            options["margin"] = self.one(1, 3, 8, 64)
        self.operands[name] = Operand(tuple(shape), dtype, **options)
        return name

    def aligned(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        """Adds an operand that is no slice, for the kernels of torch that refuse a misaligned address."""
        name = self.operand(shape, dtype)
        self.operands[name] = replace(self.operands[name], margin=0)
        return name

    def like(self, x: torch.Tensor, *shape: int, scale: float = 1.0) -> str:
        """Adds an operand of x's type, with this shape."""
        return self.operand(shape, x.dtype, scale=scale)

    def other(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> str:
        """Adds an operand that has x's shape, or broadcasts to it."""
        shape = self.one(x.shape, x.shape, x.shape[-1:], [self.one(size, 1) for size in x.shape])
        return self.operand(shape, dtype or x.dtype)

    def indices(self, shape: Sequence[int], bound: int, is_distinct: bool = False) -> str:
        name = "abcdefghijklmnop"[len(self.operands) - 1]
        self.operands[name] = Operand(tuple(shape), torch.int64, bound=bound, is_distinct=is_distinct)
        return name
