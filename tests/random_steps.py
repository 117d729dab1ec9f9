"""The steps of a random program. Each adds an op, or a pattern of them that the passes look for."""

import math

import numpy as np

from opfuse.dialects.opf.elementwise import TABLE
from opfuse.dialects.opf.layers import REDUCTIONS
from opfuse.dialects.opf.movement import SCATTER_KINDS
from opfuse.dialects.opf.windows import WINDOW_KINDS
from opfuse.dialects.values import element, rank
from opfuse.support.elements import F32, I1, I32, I64, Kind
from tests.programs import ELEMENT

STEPS = []
# A rounding could change the side of a pole or a branch cut that the operand is on.
_HAVE_POLES = ("log", "log1p", "log2", "log10", "sqrt", "rsqrt", "div", "pow", "tan", "atan2")


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


@step(8)
def arithmetic(make):
    x = make.source(Kind.NUMBER)
    operands = [x, make.partner(x)]
    make(make.pick("add", "mul", "sub", "max"), *make.pick(operands, operands[::-1]))


@step(6)
def product(make):
    a = make.source(Kind.FLOAT if not make.chance(6) else Kind.INTEGER, least_rank=1)
    *batch, k = make.shape(a)
    n, batch = make.size(), batch[:-1]
    if make.chance(3):
        b = make("transpose", make.operand((n, k), element(a)), perm=[1, 0])
    else:
        b = make.operand(make.pick((k, n), (k, k), (k, n), (*batch, k, n), (k,), (2, k, n)), element(a))
    is_wider = make.chance(6) and element(a).size < 4
    return make("matmul", a, b, to=is_wider and ("f32" if element(a).tolerance else "i32"))


def _dequantized(make, shape, of, stored):
    """Returns a tensor of that shape, decoded from a new argument in a random format."""
    axis = make.pick(len(shape) - 1, *range(len(shape)))
    if stored == "packed" and (counts := [count for count in (8, 4, 2) if shape[axis] % count == 0]):
        count, word = make.pick(*counts), ELEMENT[make.pick("ui8", "i8", "i16")]
        words = _resized(shape, axis, shape[axis] // count)
        packed = make.argument(words, word, make.generator.integers(-(2**15), 2**15, words).astype(word.dtype))
        codes = make("unpack", packed, bits=word.bits // count, axis=axis, signed=make.chance(2))
    else:
        codes = make.argument(shape, ELEMENT["i8" if stored == "packed" else stored])
    if element(codes).name == "ui8" and make.chance(3):
        codes = make("take", make.argument([make.pick(16, 5)], of), codes, axis=0)
    block = [make.pick(1, 0, 0, 2, 3) for _ in shape]
    counts = [-(-size // each) if each else 1 for size, each in zip(shape, block, strict=True)]
    scale = make.argument(counts, make.pick(of, F32), make.generator.integers(-32, 33, counts) / 32)
    zero = [make.operand(make.pick(counts, ()), make.pick(ELEMENT["i8"], of))] if make.chance(3) else []
    if max(block) > 1 or make.chance(2):
        return make("dequantize", codes, scale, *zero, block=block, to=of.name)
    wide = make("cast", codes, to=element(scale).name)
    centred = make("sub", wide, make("cast", zero[0], to=element(scale).name)) if zero else wide
    return make("cast", make("mul", centred, scale), to=of.name)


@step(4)
def quantised_product(make):
    stored = make.pick("packed", "i8", "f8E4M3FN", "packed", "f8E5M2")
    a = make.source(Kind.FLOAT, least_rank=1)
    a = _dequantized(make, make.shape(a), element(a), stored) if make.chance(3) else a
    k, n = make.shape(a)[-1], make.size()
    form = make.pick("transposed", "plain", "grouped", "sliced", "joined", "gathered", "vector", "put")
    shapes = {"plain": (k, n), "grouped": (n, 2, k // 2), "sliced": (2 * n, k), "vector": (k,)}
    b = _dequantized(make, shapes.get(form, (n, k)), element(a), stored)
    if form == "grouped":
        b = make.shaped("reshape", b, (n, k))
    elif form == "sliced":
        b = make("slice", b, axis=0, **make.pick({"start": n}, {"stop": n}, {"step": 2}, {"step": -2}))
    elif form == "joined":
        b = make("concat", b, _dequantized(make, (make.size(), k), element(a), stored), axis=0)
    elif form == "gathered":
        b = make("take", b, make.argument([make.size()], I32), axis=0)
    elif form == "put":
        step, start = make.pick(2, 1, 3), make.pick(0, 1, -1, 4)
        slots = make.constant(np.arange(n) * step + start, I32, (n,))
        b = make("put", _dequantized(make, (make.size(), k), element(a), stored), slots, b, axis=0)
    make("matmul", a, b if form in ("plain", "vector") else make("transpose", b, perm=[1, 0]))


@step(2)
def grouped_product(make):
    a = make.source(Kind.FLOAT, least_rank=1)
    a = a if rank(a) == 2 else make.shaped("reshape", a, (math.prod(make.shape(a)[:-1]), make.shape(a)[-1]))
    k, n, groups = make.shape(a)[1], make.size(), make.pick(3, 1, 5)
    if make.chance(2):
        a = make("take", a, make.argument([make.size()], I32), axis=0)
    offsets = make.generator.integers(-1, make.shape(a)[0] + 2, groups + 1)
    offsets = make.argument([groups + 1], I32, offsets if make.chance(4) else np.sort(offsets))
    stored = make.pick(None, None, "packed", "f8E4M3FN")
    b = _dequantized(make, (groups, n, k), element(a), stored) if stored else make.operand((groups, n, k), element(a))
    make("grouped_matmul", a, make("transpose", b, perm=[0, 2, 1]), offsets)


@step(1)
def quantised_embedding(make):
    table = _dequantized(make, (make.size(), make.size()), make.float, make.pick("packed", "f8E4M3FN"))
    make("take", table, make.operand(make.pick((make.size(),), (), (2, 2)), I32), axis=make.axis(table))


@step(1)
def through_fp8(make):
    x = make.source(Kind.FLOAT, exact=True)
    make("cast", make("cast", x, to=make.pick("f8E4M3FN", "f8E5M2")), to=element(x).name)


@step(6)
def any_elementwise(make):
    row = TABLE[make.generator.integers(len(TABLE))]  # hypothesis would seldom get to the last rows
    is_touchy = row.discrete or row.name in _HAVE_POLES
    x = make.source(row.kinds, exact=is_touchy)
    others = [make.partner(x) for _ in range(row.arity - 1 - row.condition)]
    others = [y if y in make.exact or not is_touchy else make.argument(make.shape(y), element(y)) for y in others]
    attributes = {name: make.pick(*choices) for name, choices in row.attributes.items()}
    make(row.name, *([make.partner(x, I1)] if row.condition else []), x, *others, **attributes)


@step(2)
def cast(make):
    to = make.any_element()
    if make.chance(8):
        make("cast", make.index(make.size()), type=to.name)
    else:
        make("cast", make.source(exact=to.kind is not Kind.FLOAT), to=to.name)


@step(3)
def reshape(make):
    shape = make.shape(x := make.source())
    options = [(1, *shape), (*shape, 1), (math.prod(shape),), shape[::-1]]
    for axis, size in enumerate(shape):
        options += [
            (*shape[:axis], *cut, *shape[axis + 1 :]) for cut in ((2, size // 2), (size // 2, 2)) if size % 2 == 0
        ]
        options += [(*shape[: axis - 1], shape[axis - 1] * size, *shape[axis + 1 :])] if axis else []
    make.shaped("reshape", x, make.pick(*reversed(options)))


@step(2)
def transpose(make):
    x = make.source(least_rank=2)
    make("transpose", x, perm=make.generator.permutation(rank(x)).tolist())


@step(1)
def broadcast(make):
    x = make.source()
    make.shaped(
        "broadcast", x, [*make.pick((), (2,), (1,)), *(make.size() if size == 1 else size for size in make.shape(x))]
    )


@step(2)
def cut(make):
    x, step = make.source(least_rank=1), make.pick(None, None, -1, 2)
    if make.chance(4):
        make("slice", x, make.index(make.pick(0, 1, -2)), make.index(make.size()), axis=make.axis(x), step=step)
    else:
        make("slice", x, axis=make.axis(x), start=make.pick(None, 1, -2, 2), stop=make.pick(None, 2, -1, 1), step=step)


def _resized(shape, axis, size):
    return [size if other == axis % len(shape) else own for other, own in enumerate(shape)]


@step(2)
def concat(make):
    axis = make.axis(x := make.source(least_rank=1))
    shapes = (make.shape(x), _resized(make.shape(x), axis, make.size()))
    parts = [x, *(make.operand(make.pick(*shapes), element(x)) for _ in range(make.pick(1, 1, 2)))]
    make("concat", *make.pick(parts, parts[::-1]), axis=axis)


@step(1)
def iota(make):
    x = make.source(Kind.NUMBER, least_rank=1)
    make("add", x, make.shaped("iota", None, make.shape(x), element(x), axis=make.axis(x)))


@step(2)
def gather(make):
    axis, of = make.axis(x := make.source(least_rank=1)), make.pick(I32, I64)
    if make.chance(2):
        make("take", x, make.operand(make.pick((make.size(),), (), (2, 2)), of), axis=axis)
    else:
        make("take_along", x, make.operand(_resized(make.shape(x), axis, make.size()), of), axis=axis)


def _put_into(make, updates, axis):
    count, slots = make.shape(updates)[axis], make.size()
    indices = make.argument([count], I32, make.generator.permutation(max(count, slots + 2))[:count] - 1)
    make("put", make.operand(_resized(make.shape(updates), axis, slots), element(updates)), indices, updates, axis=axis)


@step(1)
def put(make):
    x = make.source(least_rank=1)
    _put_into(make, x, make.pick(0, make.axis(x)))


@step(1)
def scatter_reduce(make):
    axis = make.axis(updates := make.source(least_rank=1))
    x = make.operand(_resized(make.shape(updates), axis, make.size()), element(updates))
    indices = make.operand([make.pick(size, 1) for size in make.shape(updates)], make.pick(I32, I64))
    make("scatter_reduce", x, indices, updates, axis=axis, kind=make.pick(*SCATTER_KINDS))


@step(1)
def move_rows(make):
    x = make.source(least_rank=1)
    axis = make.pick(0, make.axis(x))
    sources, targets = (make.argument(make.shape(x)[axis:][:1], I32, _shuffled(make, x, axis)) for _ in range(2))
    moved = make("take", x, sources, axis=axis)
    make("put", x, targets, make("neg", moved) if element(x) is not I1 and make.chance(2) else moved, axis=axis)


def _shuffled(make, x, axis):
    return make.generator.permutation(make.shape(x)[axis])


@step(3)
def reduce(make):
    kind = make.pick(*REDUCTIONS)
    x = make.source(least_rank=1, exact=kind.startswith("arg"))
    axes = make.pick([make.axis(x)], [make.axis(x)], list(range(rank(x))), [0, -1])
    make("reduce", x, kind=kind, axes=axes, keepdims=not make.chance(3))


@step(2)
def statistics(make):
    """Reductions of the same rows, which may need each other, and work on what they give."""
    x = make.source(Kind.FLOAT, least_rank=1)
    axes, keeps = make.pick([make.axis(x)], [make.axis(x)], [0], [0, -1]), make.chance(2)
    first = make("reduce", x, kind=make.pick("max", "sum"), axes=axes, keepdims=keeps)
    if make.chance(2):
        x = make(
            "sub", x, first if keeps or make.chance(2) else make("reduce", x, kind="max", axes=axes, keepdims=True)
        )
        x = make("exp", x) if make.chance(2) else make("mul", x, x)
    second = make("reduce", x, kind="sum", axes=axes, keepdims=keeps)
    make("add", second, make.pick(first, make.partner(second)))


@step(2)
def reduce_window(make):
    kind = make.pick("sum", *WINDOW_KINDS)
    x = make.source(least_rank=1, exact=kind == "argmax")
    window = {axis % rank(x): make.pick(2, 3, 1) for axis in (make.axis(x), make.axis(x))}
    sizes = [window.get(axis) or make.pick(size, 1) for axis, size in enumerate(make.shape(x))]
    weights = [make.operand(sizes, element(x))] if kind == "sum" and make.chance(2) else []
    axes = sorted(window)
    steps = {name: [make.pick(1, 1, 2) for _ in axes] for name in ("strides", "dilations")}
    padding = [make.pick(0, 1, 3) for _ in 2 * axes]
    make("reduce_window", x, *weights, kind=kind, axes=axes, window=[*map(window.get, axes)], padding=padding, **steps)


@step(3)
def layer(make):
    x, name = make.source(Kind.FLOAT, least_rank=1), make.pick("softmax", "rms_norm", "layer_norm")
    rows = [
        make.operand(make.shape(x)[-1:], element(x)) for _ in range(["softmax", "rms_norm", "layer_norm"].index(name))
    ]
    make(name, x, *rows, **({"eps": 0.25} if rows else {"axis": make.axis(x)}))


@step(2)
def scan(make):
    x = make.source(least_rank=1)
    to = make.pick(None, "i64" if not element(x).tolerance else "f64" if element(x).size == 8 else "f32")
    options = {
        "axis": make.pick(make.axis(x), make.axis(x), None),
        "exclusive": make.chance(3),
        "reverse": make.chance(3),
    }
    make(make.pick("cumsum", "cumsum", "cumprod"), x, to=to, **options)


@step(1)
def running_extreme(make):
    x = make.source(least_rank=1, exact=True)
    make(make.pick("cummax", "cummin"), x, axis=make.axis(x), reverse=make.chance(3))


@step(1)
def ranking(make):
    axis = make.axis(x := make.source(least_rank=1, exact=True))
    if make.chance(3):
        make("topk", x, k=make.pick(1, 2, 0))
    else:
        ordered = make("sort", x, axis=axis, descending=make.chance(2))
        make("slice", make.pick(*ordered.owner.results), axis=axis, stop=make.pick(2, None))


@step(1)
def sample(make):
    rows = make.size()
    u, temperature, top_p = (make.argument([rows], F32, make.generator.uniform(0.1, 1, rows)) for _ in range(3))
    logits = make.argument([rows, make.size()], make.float)
    make("sample", logits, u, temperature, make.argument([rows], I32), top_p)


def _columns(make, a, widths):
    """A product of each width: with weights of their own, or as slices of one."""
    depth, of = make.shape(a)[-1], element(a)
    if make.chance(2):
        return [make("matmul", a, make.operand((depth, width), of)) for width in widths]
    y = make("matmul", a, make.operand((depth, sum(widths)), of))
    y = make("add", y, make.partner(y)) if make.chance(2) else y
    ends = np.cumsum(widths).tolist()
    return [make("slice", y, axis=-1, start=end - width, stop=end) for width, end in zip(widths, ends, strict=True)]


def _spelled_rope(make, y):
    """Halves or neighbours change places, on all the features or on the first few."""
    *leading, size = make.shape(y)
    turned = make.pick(size, size, size // 4 * 2 or size)
    x = make("slice", y, axis=-1, stop=turned) if turned < size else y
    if make.chance(3):
        odd, even = (make("slice", x, axis=-1, start=start, step=2) for start in (1, 0))
        pair = [make.shaped("reshape", each, (*leading, turned // 2, 1)) for each in (make("neg", odd), even)]
        other = make.shaped("reshape", make("concat", *pair, axis=-1), (*leading, turned))
    else:
        low, high = make("slice", x, axis=-1, stop=turned // 2), make("slice", x, axis=-1, start=turned // 2)
        first = make("sub", make("mul", low, make.partner(low)), high) if make.chance(3) else make("neg", high)
        other = make("concat", first, low, axis=-1)
    x = make("add", make("mul", x, make.partner(x)), make("mul", other, make.partner(x)))
    return make("concat", x, make("slice", y, axis=-1, start=turned), axis=-1) if turned < size else x


@step(2)
def heads(make):
    """Projections, cut into heads, perhaps normed, turned, and perhaps stored in a cache."""
    a, size = make.source(Kind.FLOAT, least_rank=2), make.pick(4, 2, 32)
    rows, counts = make.shape(a)[:-1], [make.pick(2, 1) for _ in range(make.pick(1, 1, 2))]
    rows = make.pick(rows, rows, (1, *rows), (math.prod(rows),))
    for count, y in zip(counts, _columns(make, a, [count * size for count in counts]), strict=True):
        y = make.shaped("reshape", y, (*rows, count, size))
        y = make("transpose", y, perm=[*range(len(rows) - 1), -2, -3, -1]) if make.chance(2) else y
        if make.chance(2):
            given = [make.operand([size], element(y)) for _ in range(make.pick(1, 1, 2))]
            y = make("layer_norm" if given[1:] else "rms_norm", y, *given, eps=0.25)
        if make.chance(2):
            frequencies = [make.argument([make.pick(size // 2, 1)], F32)] if make.chance(3) else []
            options = {"theta": not frequencies and 50.0, "interleaved": make.chance(2)}
            y = make("rope", y, make.operand(make.shape(y)[:-2], I32), *frequencies, **options)
        elif not make.chance(4):
            y = _spelled_rope(make, y)
        if make.chance(2):
            flat = (math.prod(make.shape(y)[:-2]), *make.shape(y)[-2:])
            y = make.shaped("reshape", y, flat) if make.chance(4) else y
            _put_into(make, y, make.pick(0, make.axis(y)))


@step(2)
def gated(make):
    gate, up = _columns(make, make.source(Kind.FLOAT, least_rank=1), [make.size()] * 2)
    make(make.pick("mul", "sub"), make(make.pick("silu", "gelu"), gate), up)


@step(1)
def spelled_out_norm(make):
    x = make.source(Kind.FLOAT, least_rank=1)
    axis, of = make.pick(-1, -1, 0), element(x)

    def mean(y):
        total = make("reduce", y, kind="sum", axes=[axis], keepdims=True)
        return make("div", total, make.constant(make.pick(*[make.shape(x)[axis]] * 3, 5), of))

    x = make("sub", x, mean(x)) if make.chance(2) else x
    normed = make("mul", x, make("rsqrt", make("add", mean(make("mul", x, x)), make.constant(0.25, of))))
    make("mul", normed, make.partner(normed))


@step(2)
def spelled_out_attention(make):
    """Masks are finite, since routing may turn a fully masked row's NaN into zeros."""
    batch, count, queries, keys, size = make.pick(2, 1), make.pick(2, 1), make.size(), make.size(), make.pick(4, 8)
    of, groups = make.float, make.pick(count, 1)

    def finite(*shape):
        return make.argument(shape, of, np.round(make.generator.standard_normal(shape) * 32) / 32)

    q, k, v = finite(batch, count, queries, size), finite(batch, groups, size, keys), finite(batch, groups, keys, 4)
    is_folded = groups == count and make.chance(2)

    def multiplied(a, b):
        if not is_folded:
            return make("matmul", a, b)
        flat = make("matmul", *(make.shaped("reshape", x, (batch * count, *make.shape(x)[2:])) for x in (a, b)))
        return make.shaped("reshape", flat, (batch, count, *make.shape(flat)[1:]))

    scores = make("mul", multiplied(q, k), finite() if make.chance(3) else make.constant(make.pick(0.5, -0.25), of))
    if make.chance(3):
        scores = make("select", make.operand((batch, 1, 1, keys), I1), scores, make.constant(make.pick(-3e4, 1), of))
    if make.chance(3):
        scores = make("add", scores, finite(*make.pick((queries, keys), (batch, 1, 1, keys), (count, queries, 1))))
    elif make.chance(2):
        at = [make.shaped("iota", None, (queries, keys), I32, axis=axis) for axis in make.pick((0, 1), (1, 0))]
        scores = make("select", make("compare", *at, predicate=make.pick("ge", "le")), scores, make.constant(-3e4, of))
    scores = make("transpose", scores, perm=[1, 0, 2, 3]) if make.chance(6) else scores
    multiplied(make("softmax", scores, axis=make.pick(-1, -1, -1, -2)), v)


@step(2)
def attention(make):
    groups, size, of = make.pick(1, 2), make.pick(8, 4, 64), make.float
    count, batch, queries, keys = groups * make.pick(1, 2, 3), make.pick(2, 1, 0), make.size(), make.size()
    options = {"scale": make.pick(None, 0.5), "softcap": make.pick(None, None, 2.0), "window": make.pick(None, None, 2)}
    options |= {"causal": make.pick(None, "bottom_right", "top_left"), "rope_theta": make.pick(None, None, None, 50.0)}

    def finite(*shape):  # what hidden keys and values do with NaN is not defined
        return make.argument(shape, of, np.round(make.generator.standard_normal(shape) * 32) / 32)

    def starts(total):
        return make.argument([batch + 1], I32, np.sort(make.generator.integers(0, total + 1, batch + 1)))

    layout = make.pick("attention", "varlen_attention", "paged_attention")
    if layout == "attention":
        operands = [finite(batch, queries, count, size), *(finite(batch, keys, groups, size) for _ in "kv")]
        shape = make.pick((queries, keys), (batch, 1, 1, keys), (batch, count, queries, keys))
        operands += make.pick([], [make.operand(shape, I1)], [finite(*shape)])
    elif layout == "varlen_attention":
        operands = [
            finite(queries, count, size),
            *(finite(keys, groups, size) for _ in "kv"),
            starts(queries),
            starts(keys),
        ]
    else:
        page = make.pick(4, 1, 16)
        table = make.argument([batch, 2], I32, make.generator.integers(0, 5, 2 * batch))
        lengths = make.argument([batch], I32, make.generator.integers(0, 2 * page + 1, batch))
        operands = [
            finite(queries, count, size),
            *(finite(5, page, groups, size) for _ in "kv"),
            starts(queries),
            table,
            lengths,
        ]
    make(layout, *operands, **options)
