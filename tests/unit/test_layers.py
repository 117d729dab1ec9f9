"""Identical layers go through the passes once, with the outcome that they would have had anyway."""

import os
from random import Random

import numpy as np
import pytest

import opfuse
from opfuse import layers
from opfuse.compilation import Compilation
from opfuse.text.module import copy_of, to_text
from opfuse.text.verify import verify
from tests.programs import trace

DEPTH = 9
X, W, B = "?x16xf32", "16x16xf32", "16xf32"


@pytest.fixture
def outcomes(monkeypatch):
    """Whether each shortened function was lengthened again."""
    found, lengthen = [], layers._Shortened.lengthen
    monkeypatch.setattr(layers._Shortened, "lengthen", lambda self: found.append(lengthen(self)) or found[-1])
    return found


def assert_as_if_whole(text):
    compilation = Compilation(module := opfuse.parse(text), "main")
    opfuse.Pipeline().run(whole := copy_of(module))
    compilation.run(opfuse.Pipeline())
    verify(module)
    assert module.is_structurally_equivalent(whole), f"{to_text(module)}\n{to_text(whole)}"
    assert [op.location for op in module.walk()] == [op.location for op in whole.walk()]


def chunks(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def residual(ops, x, w, b):
    return ops.add(x, ops.relu(ops.add(ops.matmul(ops.rms_norm(x, b, eps=1e-6), w), b)))


def test_a_stack_of_residual_layers(outcomes):
    def stack(ops, x, *weights):
        x, hidden = ops.exp(x), []
        for w, b in chunks(weights, 2):
            hidden.append(x := residual(ops, x, w, b))
        return ops.softmax(x, axis=1), *reversed(hidden), weights[5]

    assert_as_if_whole(trace(stack, X, *[W, B] * DEPTH))
    assert outcomes == [True]


def test_layers_that_share_their_weights(outcomes):
    def stack(ops, x, w, b):
        for _ in range(DEPTH):
            x = residual(ops, x, w, b)
        return x

    assert_as_if_whole(trace(stack, X, W, B, donate=[0]))
    assert outcomes == [True]


def test_layers_with_sizes_of_their_own(outcomes):
    """The ops repeat from the middle of a layer, where a value with its cache's length is live."""

    def stack(ops, x, *weights):
        for number, (cache, w) in enumerate(chunks(weights, 2)):
            grown = ops.concat(cache, x, axis=0) if number else cache
            x = ops.matmul(ops.reduce(ops.tanh(grown), kind="sum", axes=[0], keepdims=True), w)
        return x

    assert_as_if_whole(trace(stack, "1x16xf32", *[X, W] * DEPTH))
    assert outcomes == [True]


def test_two_stacks(outcomes):
    def stacks(ops, x, *weights):
        for w, b in chunks(weights[: 2 * DEPTH], 2):
            x = residual(ops, x, w, b)
        for w in weights[2 * DEPTH :]:
            x = ops.tanh(ops.matmul(x, w))
        return x

    assert_as_if_whole(trace(stacks, X, *[W, B] * DEPTH, *[W] * DEPTH))
    assert outcomes == [True, True]


def test_layers_with_caches_and_lengths_of_their_own(outcomes):
    def stack(ops, x, *state):
        results = []
        for w, cache, length in chunks(state, 3):
            slots = ops.add(ops.iota(type="2xi32", axis=0), length)
            cache = ops.put(cache, slots, ops.matmul(x, w), axis=0)
            x = ops.matmul(ops.softmax(x, axis=1), cache)
            results += [cache, ops.add(length, ops.constant(2, "i32"))]
        return x, *results

    donated = [number for number in range(1, 3 * DEPTH + 1) if number % 3 != 1]
    assert_as_if_whole(trace(stack, "2x16xf32", *[W, W, "i32"] * DEPTH, donate=donated))
    assert outcomes == [True]


def test_a_pass_that_merges_all_the_layers_sees_them_all(outcomes):
    def chain(ops, x, *scales):
        for scale in scales:
            x = ops.sin(ops.mul(x, scale))
        return x

    assert_as_if_whole(trace(chain, X, *[B] * DEPTH))
    assert outcomes == [False]


@pytest.mark.parametrize("fault", ["a counter", "a transpose", "a growing size", "a skip", "a shared weight"])
def test_layers_that_only_look_alike(fault):
    def stack(ops, x, extra, *weights):
        count, seen = ops.constant(0.0, "f32"), []
        for number, (w, b) in enumerate(chunks(weights, 2)):
            if fault == "a counter":
                count = ops.add(count, ops.constant(1.0, "f32"))
            elif fault == "a transpose":
                extra = ops.transpose(extra, perm=[1, 0])
            elif fault == "a growing size":
                x = ops.concat(x, extra, axis=0)
            seen.append(x := residual(ops, x, weights[0] if fault == "a shared weight" and number == 6 else w, b))
        return ops.mul(ops.add(x, seen[5]) if fault == "a skip" else x, count), extra

    assert_as_if_whole(trace(stack, X, W, *[W, B] * DEPTH))


def random_layer(pick):
    """Returns a function from two carried values and a layer's arguments to the next two, and a result or none."""
    steps = [(pick.randrange(7), pick.random(), pick.random()) for _ in range(pick.randint(3, 8))]
    kept, is_returned = pick.random(), pick.random() < 0.5

    def layer(ops, carried, shared, w, b):
        values = [*carried, ops.matmul(carried[0], w)]
        for kind, first, second in steps:
            x, y = values[int(first * len(values))], values[int(second * len(values))]
            choices = [
                lambda x=x, y=y: ops.add(x, y),
                lambda x=x: ops.mul(x, b),
                lambda x=x: ops.tanh(ops.matmul(x, w)),
                lambda x=x: ops.softmax(x, axis=1),
                lambda x=x: ops.sub(x, shared),
                lambda x=x: ops.cumsum(x, axis=1),
                lambda x=x: ops.mul(x, ops.constant(0.5, "f64")),
            ]
            values.append(choices[kind]())
        other = values[int(kept * len(values))]
        return (ops.tanh(ops.add(values[-1], values[2])), other), [other] * is_returned

    return layer


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPFUSE_TEST_EXAMPLES", 8))))
def test_random_stacks_give_the_references_values(seed):
    layer, depth = random_layer(Random(seed)), 7 + seed % 3

    def stack(ops, x, y, *weights):
        carried, shared, results = (x, y), ops.cos(y), []
        for w, b in chunks(weights, 2):
            carried, returned = layer(ops, carried, shared, w, b)
            results += returned
        return *carried, *results

    generator = np.random.default_rng(seed)
    shapes = [(3, 16), (3, 16), *[(16, 16), (16,)] * depth]
    arguments = [generator.normal(0, 0.3, shape) for shape in shapes]
    compilation = Compilation(opfuse.parse(text := trace(stack, *arguments)), "main")
    compilation.run(opfuse.Pipeline())
    results, expected = (
        opfuse.compile(each, target="cpu", pipeline="")(*arguments) for each in (compilation.module, text)
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-9)
