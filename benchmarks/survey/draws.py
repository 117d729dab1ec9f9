"""Draws the survey's cases: an operand with a random shape, type and layout, and a short chain of operations on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from random import Random

import torch

from benchmarks.survey.operations import CHAINED, OPERATIONS, Operation
from benchmarks.survey.state import Draw
from benchmarks.versus_torch import Case, Operand

_TYPES = {torch.bfloat16: 4, torch.float32: 4, torch.float16: 2, torch.int32: 1, torch.int64: 1, torch.bool: 0.5}
_TYPES |= {torch.int8: 0.3, torch.int16: 0.2}
_LARGEST = 2**27  # elements of any one tensor


def draw_case(random: Random, operations: Sequence[Operation], most: int = 2**26) -> Case | None:
    """Returns a case that applies the operations in turn to about 2^10 to `most` elements.

    It draws again until the operand suits them, and returns None if none seems to.
    """
    for _ in range(5000 if len(operations) == 1 else 50):
        draw = Draw(random)
        count, rank = draw.size(min(2**10, most), most), random.choice((1, 2, 2, 2, 3, 3, 4, 4, 5))
        cuts = sorted(random.random() for _ in range(rank - 1))
        shape = [draw.near(count ** (end - start)) for start, end in zip([0, *cuts], [*cuts, 1], strict=True)]
        draw.operand(shape, *random.choices(list(_TYPES), list(_TYPES.values())), name="x")
        with suppress(AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return _apply(draw, operations)
    return None


def _meta(operand: Operand) -> torch.Tensor:
    tensor = torch.empty(operand.shape, dtype=operand.dtype, device="meta")
    tensor.fake_device = tensor.device  # torch's shape rule for _weight_int4pack_mm expects a fake tensor
    return tensor


def _apply(draw: Draw, operations: Sequence[Operation]) -> Case:
    """Writes each operation for the result of those before it, which it finds by running them on meta tensors."""
    statements: list[str] = []
    x = _meta(draw.operands["x"])
    for operation in operations:
        assert isinstance(x, torch.Tensor) and x.ndim
        statements.append(f"x = {operation(draw, x)}")
        case = Case("; ".join(statements), draw.operands)
        x = case.function()(*map(_meta, draw.operands.values()))
        shapes = [each.shape for each in (*draw.operands.values(), x[0] if isinstance(x, tuple) else x)]
        assert all(0 < math.prod(shape) <= _LARGEST for shape in shapes)
    return case


def draw_cases(seed: int, count: int, most: int = 2**26) -> Iterator[Case]:
    """Yields a case for each operation in turn, in a random order. Half have another before or after it, or both."""
    random = Random(seed)
    for operation in islice(cycle(random.sample(OPERATIONS, len(OPERATIONS))), count):
        before, after = random.choice([(0, 0), (0, 0), (0, 0), (1, 0), (0, 1), (1, 1)])
        chain = [*random.sample(CHAINED, before), operation, *random.sample(CHAINED, after)]
        if case := draw_case(random, chain, most) or draw_case(random, [operation], most):
            yield case
