"""The arithmetic on coordinates that decoding is written in, and what quantised layers launch."""

import math
from random import Random

import numpy as np
import pytest
from xdsl.utils.exceptions import VerifyException

import opfuse
from benchmarks.quantised_programs import FORMATS, layer
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.dialects.values import static_shape
from opfuse.passes.quantised.affine import Affine, Axis, reshaped
from opfuse.program import entry_function
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.interpreter import interpret
from opfuse.support.errors import OpfuseError
from tests.gpu.test_quantised_programs import SMALL, example, layer_arguments
from tests.programs import random, trace
from tests.random_programs import Maker
from tests.random_steps import quantised_product
from tests.unit.test_plans import launched


def evaluated(at, point):
    def atom(each):
        if isinstance(each, Axis):
            return point[each.number]
        digits = evaluated(each.of, point) // each.divisor
        return digits if each.modulus is None else digits % each.modulus

    return sum((atom(each) * factor for each, factor in at.terms), at.constant + 0 * point[0])


def any_shape(generator, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(generator.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return (*shape, count)


def test_coordinates_through_any_views_are_numpys():
    for seed in range(300):
        generator, steps = Random(seed), []
        view = whole = np.arange(generator.choice([96, 256, 360]))
        for _ in range(5):
            shape, axis = view.shape, generator.randrange(view.ndim)
            order, start = generator.sample(range(view.ndim), view.ndim), generator.randrange(shape[axis])
            step = generator.choice([1, 1, 2, -1, -3])
            view = view[(slice(None),) * axis + (slice(start, None, step),)] if seed % 2 else view
            steps.append((axis, *((start, step) if seed % 2 else (0, 1)), order, view.transpose(order).shape))
            view = view.transpose(order).reshape(any_shape(generator, view.size))
            steps[-1] += (view.shape,)
        at = Affine.point(view.shape)
        for axis, start, step, order, before, after in reversed(steps):
            turned = reshaped(at, after, before)
            at = [turned[order.index(own)] for own in range(len(order))]
            at[axis] = at[axis] * step + start
        found = evaluated(at[0], np.indices(view.shape))
        assert (whole[found] == view).all() and at[0].bounds[0] <= found.min() <= found.max() <= at[0].bounds[1]


def test_a_reshape_and_its_inverse_leave_nothing():
    for seed in range(100):
        shape, other = (any_shape(Random(2 * seed + side), 2**10) for side in (0, 1))
        back = reshaped(reshaped(Affine.point(shape), shape, other), other, shape)
        assert back == Affine.point(shape) and math.prod(other) == 2**10


def test_random_formats_keep_their_values_through_each_rule():
    fired = ""
    for seed in range(60):
        maker = Maker(Random(seed).randint)
        try:
            quantised_product(maker)
        except VerifyException:
            continue
        case, remarks = maker.finish(), []
        module = opfuse.parse(case.text)
        expected, tolerance = interpret(entry_function(module), case.arguments, exact=True), tolerance_of(module)
        opfuse.Pipeline(remarks=remarks.append).run(module)
        assert (
            compare(interpret(entry_function(module), case.arguments, exact=True), expected, tolerance).mismatch is None
        )
        fired += "".join(each for each in remarks if "was not" not in each)
    assert all(f"[{name}]" in fired for name in ("raise_dequantize", "multiply_codes", "decode_in_product"))


@pytest.mark.parametrize("format", FORMATS)
def test_an_fp8_layer_launches_two_kernels_more_and_the_others_none(format):
    module = layer(format, False, SMALL)
    shapes = [each.shape for each in layer_arguments(module, False)]
    opfuse.Pipeline("to-cuda").run(module)
    count = len(launched(Planner(entry_function(module), CUDA_KERNELS), *shapes))
    assert count == 7 + {"fp8-tensor": 1, "fp8-rows": 2, "fp8-blocks": 2}.get(format, 0)


@pytest.mark.parametrize("format, more", [("int8", 0), ("fp8-tensor", 1), ("fp8-rows", 1), ("fp8-blocks", 1)])
def test_a_decode_step_of_llama_8b_launches_about_as_many_kernels_as_in_bf16(format, more):
    """That takes six here, since a call's first product cannot load its weights beside a norm."""
    opfuse.Pipeline("to-cuda").run(module := layer(format, True))
    function, sizes = entry_function(module), {"keys": 128, "values": 128, "starts": 2}
    shapes = [tuple(size or sizes.get(x.name_hint, 1) for size in static_shape(x)) for x in function.args]
    assert len(launched(Planner(function, CUDA_KERNELS), *shapes)) == 6 + more


def test_scales_of_the_wrong_size_are_an_error_at_the_call():
    program = opfuse.compile(example("compressed_tensors"), target="cpu")
    with pytest.raises(OpfuseError, match=r":10:3: error: expected dimension 1 of 'scale'.* equal to 2 .*got 4"):
        program(random("3x256xbf16"), random("8x32xi32"), random("8x4xbf16"))


def _to_codes(ops, x, of):
    return ops.cast(ops.round(ops.mul(x, x)) if of == "i8" else ops.mul(x, x), to=of)


@pytest.mark.parametrize(
    "body, type, tolerance",
    [
        (lambda ops, x: ops.cast(x, to="f32"), "4xf8E5M2", 2e-5),
        (lambda ops, x: ops.cast(x, to="f8E5M2"), "4xf32", 2e-5),
        (lambda ops, x: ops.cast(ops.exp(x), to="i8"), "4xf32", 2e-5),
        (lambda ops, x: ops.matmul(x, x), "4xf8E4M3FN", 4e-3),
        (lambda ops, x: _to_codes(ops, x, "f8E4M3FN"), "4xf32", 5e-2),
        (lambda ops, x: _to_codes(ops, x, "i8"), "4xf32", 5e-2),
    ],
)
def test_only_a_program_that_quantises_gets_the_wide_tolerance(body, type, tolerance):
    assert tolerance_of(opfuse.parse(trace(body, type))) == tolerance
    codes = np.array([127, -128], np.int8)
    assert (compare([codes - np.int8([1, -1])], [codes], tolerance).mismatch is None) == (tolerance == 5e-2)
    assert compare([codes[::-1]], [codes], tolerance).mismatch is not None
