"""Seeded random programs, biased toward what breaks fusion: shared values, equal sizes, broadcasts, `?` and 1."""

from random import Random

import numpy as np
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.values import element, rank, static_shape
from tests.programs import trace

ROWS = 3  # what every ? is
WITH_INDICES = 100_000  # seeds from here on also gather, scatter and rope


def _type(shape, name):
    return "x".join([*("?" if size is None else str(size) for size in shape), name])


def _step(ops, pick, x, others):
    """One op on x, with operands from `others` where it needs them."""
    shape, name = static_shape(x), element(x).name
    axis = pick.randrange(-rank(x), rank(x)) if shape else 0
    y = pick.choice(others)
    kind = pick.choice(["binary"] * 5 + ["matmul"] * 4 + ["unary"] * 2 + ["constant", "view", "view", "row", "move"])
    if kind == "binary":
        return getattr(ops, pick.choice(["add", "sub", "mul", "max"]))(*pick.sample([x, y], 2))
    if kind == "matmul":
        return ops.matmul(x, y)
    if kind == "unary":
        return getattr(ops, pick.choice(["relu", "tanh", "sigmoid", "neg", "gelu"]))(x)
    if kind == "constant":
        constant = ops.constant(
            pick.choice([0, 1, 0.5, -2]), _type([size or 1 for size in shape[pick.randrange(3) :]], name)
        )
        return getattr(ops, pick.choice(["add", "mul"]))(x, constant)
    if kind == "view":
        merged = (*shape[:-2], shape[-1] and shape[-2] and shape[-1] * shape[-2]) if rank(x) > 1 else shape
        split = (2, 2, *shape[1:]) if shape[:1] == (4,) else (*shape[:-1], 2, 2) if shape[-1:] == (4,) else (1, *shape)
        return pick.choice(
            [
                lambda: ops.transpose(x, perm=pick.sample(range(rank(x)), rank(x))),
                lambda: ops.reshape(x, type=_type(pick.choice([merged, split, split]), name)),
                lambda: ops.broadcast(x, type=_type([2, *(4 if size == 1 else size for size in shape)], name)),
                lambda: ops.slice(x, axis=axis, **pick.choice([{"step": -1}, {"stop": 1}, {"start": 1}])),
            ]
        )()
    if kind == "row":
        return pick.choice(
            [
                lambda: ops.softmax(x, axis=axis),
                lambda: ops.reduce(x, kind=pick.choice(["sum", "max"]), axes=[axis], keepdims=pick.random() < 0.7),
                lambda: ops.rms_norm(x, y, eps=0.5),
                lambda: ops.cumsum(x, axis=axis, reverse=pick.random() < 0.5),
            ]
        )()
    return ops.concat(x, y, axis=axis) if pick.random() < 0.5 else ops.select(ops.compare(x, x, predicate="ge"), x, y)


def _indexed_step(ops, pick, x, others):
    """The same, for ops that compute where they read or write."""
    shape, name, y = static_shape(x), element(x).name, pick.choice(others)
    axis = pick.randrange(rank(x)) if shape else 0
    at = ops.constant(np.array(pick.sample(range(-1, 6), 4)), "4xi32")
    heads = _type((*shape[:-1], 2, 2), name)
    return pick.choice(
        [
            lambda: ops.take(x, at, axis=axis),
            lambda: ops.put(y, at, x, axis=0),
            lambda: ops.rope(ops.reshape(x, type=heads), at, theta=10.0, interleaved=pick.random() < 0.5),
            lambda: ops.rope(x, ops.constant(3, "i32"), theta=10.0),
            lambda: ops.concat(ops.neg(ops.slice(x, axis=-1, start=2)), ops.slice(x, axis=-1, stop=2), axis=-1),
            lambda: ops.add(x, ops.iota(type=_type(shape[-1:], name), axis=0)),
            lambda: ops.cumsum(x, exclusive=True),
            lambda: ops.slice(ops.sort(x, axis=axis, descending=True)[0], axis=axis, stop=2),
        ]
    )()


def random_program(seed, name="f32"):
    """The text, and the shape of each argument. A program may still ask for sizes that do not agree."""
    pick = Random(seed)
    pool = [(4, 4), (4, 4), (None, 4), (None, 4), (4,), (4, 1), (1, 4), (), (2, 4, 4), (2, 2, 4), (2, 1, 4), (None, 1)]
    shapes = [(4, 4), *(pick.choice(pool) for _ in range(4))]

    def body(ops, *arguments):
        values = list(arguments)
        for _ in range(pick.randint(5, 40)):
            length = len(ops.block.ops)
            try:
                step = _indexed_step if seed >= WITH_INDICES and pick.random() < 0.3 else _step
                value = step(ops, pick, pick.choice(values[-2:] if pick.random() < 0.7 else values), values)
                value.owner.check()
                if rank(value) > 4:
                    raise VerifyException("too large")
                values.append(value)
            except VerifyException:
                for op in list(ops.block.ops)[length:][::-1]:
                    ops.block.erase_op(op)
        return [values[-1], *pick.sample(values, pick.randint(0, 3))]

    return trace(body, *(_type(shape, name) for shape in shapes)), [
        tuple(size or ROWS for size in shape) for shape in shapes
    ]
