"""Every kernel family plans empty, odd and huge tensors, in any layout, within CUDA's limits. This needs no GPU.

Each family picks its schedule by a cost model, whose corners the tests of values reach only where there is a device.
"""

import math
import os
from functools import cache
from random import Random

import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.program import entry_function
from tests.programs import ELEMENT, trace

DRAWS = int(os.environ.get("OPFUSE_TEST_EXAMPLES", 0)) or 40
SIZES = (0, 1, 1, 2, 3, 7, 8, 33, 64, 197, 1024, 4099, 65537, 1 << 20, 3 << 23, (1 << 31) + 8)
MOST_ELEMENTS = 1 << 33
FEWEST_REFUSED = 1 << 30  # elements; docs/interface.md has the limits


def transposed(ops, w):
    return ops.transpose(w, perm=[1, 0])


def int4_product(ops, x, words, scale):
    weight = ops.dequantize(ops.unpack(words, bits=4, axis=1, signed=True), scale, block=[1, 128], to="bf16")
    return ops.matmul(x, transposed(ops, weight))


def window(kind, **options):
    return lambda ops, x: ops.reduce_window(x, kind=kind, axes=[1, 2], window=[3, 3], padding=[1, 2, 1, 2], **options)


def along_each_axis(name, body, *types):
    return {f"{name}, axis {axis}": (lambda *given, axis=axis: body(*given, axis), *types) for axis in range(3)}


# A letter in a type is a size to draw, and T is an element to draw.
PROGRAMS = {
    "map": (lambda ops, x, y, z: ops.add(ops.mul(x, y), z), "a b c T", "a b c T", "b 1 T"),
    **along_each_axis("concat", lambda ops, x, axis: ops.concat(x, ops.neg(x), axis=axis), "a b c T"),
    **along_each_axis("take", lambda ops, x, at, axis: ops.take(x, at, axis=axis), "a b c T", "d i32"),
    **along_each_axis("sum", lambda ops, x, axis: ops.reduce(x, kind="sum", axes=[axis]), "a b c T"),
    "sum of a product": (lambda ops, x, y: ops.reduce(ops.mul(x, y), kind="sum", axes=[0, 2]), *["a b c T"] * 2),
    **along_each_axis("softmax", lambda ops, x, axis: ops.softmax(x, axis=axis), "a b c F"),
    "layer norm": (lambda ops, x, w: ops.layer_norm(x, w, w, eps=1e-5), "a b F", "b F"),
    **along_each_axis("cumsum", lambda ops, x, axis: ops.cumsum(x, axis=axis), "a b c T"),
    "cummax": (lambda ops, x: ops.cummax(x, axis=1, type=[type_text(x), "?x?x?xi64"]), "a b c T"),
    "sort": (lambda ops, x: ops.sort(x, axis=1, type=[type_text(x), "?x?x?xi64"]), "a b c T"),
    "max pooling": (window("max", strides=[2, 2]), "a b c d T"),
    "sum pooling": (window("sum"), "a b c d T"),
    "put": (lambda ops, x, at, new: ops.put(x, at, new, axis=1), "a b c T", "d i32", "a d c T"),
    **{
        f"{kind} of {name}": (
            lambda ops, x, at, new, kind=kind: ops.scatter_reduce(x, at, new, axis=1, kind=kind),
            *("a b c T", indices, "a d c T"),
        )
        for kind in ("sum", "max")
        for name, indices in (("rows", "1 d 1 i32"), ("elements", "a d c i64"))
    },
    "product": (lambda ops, x, w, r: ops.add(ops.matmul(x, transposed(ops, w)), r), "a b F", "c b F", "a c F"),
    "batched product": (lambda ops, x, w: ops.matmul(x, w), "d a b F", "d b c F"),
    "grouped product": (lambda ops, x, w, at: ops.grouped_matmul(x, w, at), "a b F", "8 b c F", "9 i32"),
    "FP8 product": (lambda ops, x, w: ops.matmul(x, transposed(ops, w), to="bf16"), "a b f8E4M3FN", "c b f8E4M3FN"),
    "int4 product": (int4_product, "a 1024 bf16", "b 128 i32", "b 8 bf16"),
    "attention": (lambda ops, q, k: ops.attention(q, k, k, causal="bottom_right"), "a b 4 64 H", "a c 2 64 H"),
    "masked attention": (lambda ops, q, k, m: ops.attention(q, k, k, m), "a b 2 64 H", "a c 2 64 H", "a 1 b c i1"),
    "paged attention": (
        lambda ops, q, k, starts, table, lengths: ops.paged_attention(q, k, k, starts, table, lengths),
        *("a 8 128 H", "b 16 2 128 H", "4 i32", "3 c i32", "3 i32"),
    ),
}
ELEMENTS = {"T": ("i8", "bf16", "f32", "i64"), "F": ("bf16", "f32", "f64"), "H": ("f16", "f32")}


def type_text(x):
    return str(x.type).removeprefix("tensor<").removesuffix(">")


@cache
def planner_of(name, target, types):
    module = opfuse.parse(trace(PROGRAMS[name][0], *types))
    opfuse.Pipeline("to-cuda", target=target).run(module)
    return Planner(entry_function(module), CUDA_KERNELS)


def layout_of(shape, of, pick):
    """Contiguous, with its axes in any order, cut from longer rows, or broadcast along one axis."""
    kind, order = pick.choice(["contiguous", "contiguous", "permuted", "sliced", "broadcast"]), [*range(len(shape))]
    if kind == "permuted":
        pick.shuffle(order)
    whole = [max(shape[axis], 1) + (3 if kind == "sliced" and axis == order[-1] else 0) for axis in order]
    strides = dict(zip(order, contiguous_strides(whole), strict=True))
    if kind == "broadcast":
        strides[pick.choice(order)] = 0
    return Layout(shape, tuple(strides[axis] for axis in sorted(order)), of.size * (kind == "sliced"))


def draw(name, pick):
    """Returns the types of a program's arguments, and layouts for them."""
    arguments = [each.split() for each in PROGRAMS[name][1:]]
    letters = sorted({size for *sizes, _ in arguments for size in sizes if size.isalpha()})
    elements = {letter: pick.choice(options) for letter, options in ELEMENTS.items()}
    while True:
        drawn = {letter: pick.choice(SIZES) for letter in letters}
        shapes = [tuple(drawn[size] if size in drawn else int(size) for size in sizes) for *sizes, _ in arguments]
        if all(math.prod(filter(None, shape)) <= MOST_ELEMENTS for shape in [*shapes, drawn.values()]):
            break
    types, layouts = [], []
    for (*sizes, of), shape in zip(arguments, shapes, strict=True):
        types.append("x".join([*("?" if size in drawn else size for size in sizes), elements.get(of, of)]))
        layouts.append(layout_of(shape, ELEMENT[elements.get(of, of)], pick))
    return tuple(types), layouts


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_size_gets_a_plan_that_cuda_can_launch(name):
    for number in range(DRAWS):
        pick = Random(f"{name} {number}")
        device = pick.choice([DeviceInfo(), DeviceInfo(), DeviceInfo("sm_80", 46, shared_bytes=99 << 10)])
        types, layouts = draw(name, pick)
        case = f"draw {number}: {device.target}, {types}, {layouts}"
        try:
            plan = planner_of(name, device.target, types).plan(layouts, device)
        except opfuse.OpfuseError as error:
            assert error.location and max(math.prod(each.shape) for each in layouts) >= FEWEST_REFUSED, case
            continue
        for config, _ in plan.launches:
            assert 0 < config.blocks < 1 << 31 and config.blocks % config.cluster == 0, case
            assert config.variant.threads <= 1024 and config.variant.shared_bytes <= device.shared_bytes, case
            assert config.cluster <= (device.max_cluster if device.is_hopper else 1), case
