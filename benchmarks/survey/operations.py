"""The operations of the survey. Each writes a Python expression for a tensor `x`, and asserts what it needs of x."""

import math
from collections.abc import Callable

from torch import Tensor, bfloat16, float32, int8, int32
from torch import bool as torch_bool

from benchmarks.survey.state import Draw

Operation = Callable[[Draw, Tensor], str]


def _on(kind: str, *operations: Operation) -> list[Operation]:
    """Restricts operations to the types "float", "integer", "bits" (integers and bools) or "number"."""

    def restricted(operation: Operation) -> Operation:
        def write(draw: Draw, x: Tensor) -> str:
            kinds = "float number" if x.is_floating_point() else "bits" + " integer number" * (x.dtype != torch_bool)
            assert kind in kinds
            return operation(draw, x)

        return write

    return list(map(restricted, operations))


def _each(names: str, write: Callable[[str, Draw, Tensor], str]) -> list[Operation]:
    return [lambda draw, x, name=name: write(name, draw, x) for name in names.split()]


def _resized(x: Tensor, axis: int, size: int) -> list[int]:
    return [size if each == axis else x.shape[each] for each in range(x.ndim)]


def _up_to(draw: Draw, x: Tensor, axis: int) -> int:
    return draw.size(max(x.shape[axis] // 16, 1), x.shape[axis])


def _concat(draw: Draw, x: Tensor) -> str:
    axis = draw.axis(x)
    others = [draw.like(x, *_resized(x, axis, _up_to(draw, x, axis))) for _ in range(draw.one(1, 1, 2, 4))]
    return f"torch.cat([x, {', '.join(others)}], {axis})"


def _slice(draw: Draw, x: Tensor) -> str:
    return f"x[{':, ' * draw.axis(x)}{draw.one('1:', ':-1', '::2', '8:', '1::3')}] * 2"


def _index_select(name: str, draw: Draw, x: Tensor) -> str:
    axis = draw.one(0, draw.axis(x))
    indices = draw.indices([2 * _up_to(draw, x, axis)], x.shape[axis])
    return f"x.index_select({axis}, {indices})" if name == "index_select" else f"x[{':, ' * axis}{indices}]"


def _gather(draw: Draw, x: Tensor) -> str:
    axis = draw.axis(x)
    return f"x.gather({axis}, {draw.indices(_resized(x, axis, _up_to(draw, x, axis)), x.shape[axis])})"


def _scatter(name: str, draw: Draw, x: Tensor) -> str:
    shape = _resized(x, x.ndim - 1, _up_to(draw, x, -1))
    indices, values = draw.indices(shape, x.shape[-1], is_distinct=name == "scatter"), draw.like(x, *shape)
    combiner = ", 'amax'" if name == "scatter_reduce" else ""
    return f"x.{name}(-1, {indices}, {values}{combiner})"


def _scatter_rows(name: str, draw: Draw, x: Tensor) -> str:
    count = _up_to(draw, x, 0) * (draw.one(1, 8) if name == "index_add" else 1)
    indices = draw.indices([count], x.shape[0], is_distinct=name == "index_copy")
    combiner = ", 'amax'" if name == "index_reduce" else ""
    return f"x.{name}(0, {indices}, {draw.like(x, count, *x.shape[1:])}{combiner})"


def _slice_scatter(draw: Draw, x: Tensor) -> str:
    axis = draw.axis(x)
    size = _up_to(draw, x, axis)
    return f"x.slice_scatter({draw.like(x, *_resized(x, axis, size))}, {axis}, {x.shape[axis] - size})"


def _product(name: str, draw: Draw, x: Tensor) -> str:
    k, n = x.shape[-1], draw.size(1, 8192)
    assert x.numel() * n < 2**36
    shapes = {"linear": (n, k), "matmul": (k, n), "batched": (*x.shape[:-2], k, n), "vector": (k,)}
    weight = draw.like(x, *shapes[name], scale=k**-0.5)
    return f"F.linear(x, {weight}, {draw.like(x, n)})" if name == "linear" else f"x @ {weight}"


def _baddbmm(draw: Draw, x: Tensor) -> str:
    (batch, m, k), n = x.shape, draw.size(1, 1024)
    return f"torch.baddbmm({draw.like(x, batch, m, n)}, x, {draw.like(x, batch, k, n, scale=k**-0.5)})"


def _integer_product(draw: Draw, x: Tensor) -> str:
    """cuBLAS takes only contiguous operands, with sizes that 8 divides."""
    assert x.dtype == int8 and x.ndim == 2 and x.shape[0] > 16 and x.shape[1] % 8 == 0
    return f"torch._int_mm(x.contiguous(), {draw.like(x, 8 * draw.size(4, 512), x.shape[1])}.contiguous().T)"


def _quantised_product(name: str, draw: Draw, x: Tensor) -> str:
    """torch's kernels take contiguous bf16 matrices, with sizes that 16 divides, or 128 for 4-bit codes."""
    assert x.dtype == bfloat16 and x.ndim == 2 and x.shape[1] % 128 == 0 and x.shape[0] <= 4096
    (m, k), n = x.shape, 16 * draw.size(2, 256)
    if name == "int8":
        weight, scales = draw.operand((n, k), int8), draw.like(x, n, scale=k**-0.5)
        return f"torch._weight_int8pack_mm(x.contiguous(), {weight}.contiguous(), {scales}.contiguous())"
    if name == "int4":
        words, scales = draw.operand((n // 8, k // 128, 32, 4), int32), draw.like(x, k // 128, n, 2, scale=k**-0.5)
        return f"torch._weight_int4pack_mm(x.contiguous(), {words}.contiguous(), 128, {scales}.contiguous())"
    a, b = (f"{each}.to(torch.float8_e4m3fn).contiguous()" for each in ("x.clamp(-448, 448)", draw.like(x, n, k)))
    left, right = (
        f"{draw.aligned([size], float32)}.contiguous().view{shape}" for size, shape in ((m, (m, 1)), (n, (1, n)))
    )
    if name == "fp8":
        return f"torch._scaled_mm({a}, {b}.T, {left}, {right}, out_dtype=torch.bfloat16)"
    return f"torch.ops.aten._scaled_mm_v2({a}, {b}.T, [{left}], [1], [], [{right}], [1], [], None, torch.bfloat16)"


def _grouped_product(name: str, draw: Draw, x: Tensor) -> str:
    """torch's kernels take contiguous bf16 matrices, with sizes that 16 divides."""
    assert x.dtype == bfloat16 and x.ndim == 2 and x.shape[1] % 16 == 0
    (m, k), groups, n = x.shape, draw.size(2, 64), 16 * draw.size(2, 128)
    assert x.numel() * n < 2**36
    ends = f"torch.arange(1, {groups + 1}, device=x.device).square().mul({m}).floor_divide({groups**2}).int()"
    a, b = "x.contiguous()", f"{draw.like(x, groups, n, k, scale=k**-0.5)}.contiguous()"
    if name == "bf16":
        return f"torch._grouped_mm({a}, {b}.mT, {ends})"
    a, b = (f"{each}.clamp(-448, 448).to(torch.float8_e4m3fn)" for each in (a, b))
    left, right = (f"{draw.aligned(shape, float32)}.contiguous()" for shape in ([m], [groups, n]))
    return f"torch._scaled_grouped_mm({a}, {b}.mT, {left}, {right}, {ends}, out_dtype=torch.bfloat16)"


def _running_product(name: str, draw: Draw, x: Tensor) -> str:
    axis = draw.axis(x)
    assert x.shape[axis] <= 2**16  # the rounding errors of more factors would pass the tolerance
    return f"(1 + x.float() / 4096).{name}({axis})"


def _attention(name: str, draw: Draw, x: Tensor) -> str:
    batch, heads, queries, size = x.shape
    keys = queries if name == "causal" else draw.one(queries, draw.size(16, 8192))
    assert 8 <= size <= 576 and batch < 2**16 and heads <= 128 and x.numel() * keys < 2**35
    assert batch * heads * queries * keys < 2**29  # torch may store the scores
    k, v = (draw.like(x, batch, heads, keys, size) for _ in "kv")
    is_misaligned = any(operand.margin % 8 for operand in draw.operands.values())
    assert not (is_misaligned and x.dtype.itemsize == 4 and size % 4 == 0)  # torch 2.11's own kernel may fault
    option = "is_causal=True" if name == "causal" else ""
    if name == "biased":
        option = draw.like(x, draw.one(1, batch), draw.one(1, heads), draw.one(1, queries), keys)
    return f"F.scaled_dot_product_attention(x, {k}, {v}, {option})"


def _norm(name: str, draw: Draw, x: Tensor) -> str:
    assert x.shape[-1] > 1
    parameters = ", ".join(draw.like(x, x.shape[-1]) for _ in range(1 + (name == "layer_norm")))
    return f"F.{name}(x, [{x.shape[-1]}], {parameters}, 1e-5)"


def _channel_norm(name: str, draw: Draw, x: Tensor) -> str:
    weight, bias = (draw.like(x, x.shape[1]) for _ in range(2))
    if name == "batch_norm":
        return f"F.batch_norm(x, {weight}, {bias}.abs(), {weight}, {bias})"
    assert math.prod(x.shape[2:]) > 1
    return f"F.group_norm(x, {math.gcd(x.shape[1], draw.one(1, 8, 32, x.shape[1]))}, {weight}, {bias})"


def _pool(name: str, draw: Draw, x: Tensor) -> str:
    window = draw.one("7", "4") if "adaptive" in name else draw.one("2", "3, 2, 1", "3, 1, 1", "5, 1, 2", "4")
    assert x.ndim == int(name[-2]) + 2 and min(x.shape[2:]) >= 7
    return f"F.{name}(x, {window})"


def _convolution(name: str, draw: Draw, x: Tensor) -> str:
    channels, spatial = x.shape[1], x.ndim - 2
    size = {"pointwise": 1, "patches": draw.one(2, 4, 16), "depthwise": draw.one(3, 3, 5, 7)}[name]
    outputs, inputs = (channels, 1) if name == "depthwise" else (draw.size(16, 1024), channels)
    assert x.numel() * outputs < 2**36 and min(x.shape[2:]) >= size
    weight = draw.like(x, outputs, inputs, *[size] * spatial, scale=(inputs * size**spatial) ** -0.5)
    options = f"padding={size // 2}, groups={channels}" if name == "depthwise" else f"stride={size}"
    return f"F.conv{spatial}d(x, {weight}, {draw.like(x, outputs)}, {options})"


def _variance(name: str, draw: Draw, x: Tensor) -> str:
    axes = draw.axes(x)
    assert math.prod(x.shape[axis] for axis in axes) > 1
    return f"torch.{name}(x, {axes})"


def _top(draw: Draw, x: Tensor) -> str:
    axis = draw.axis(x)
    return f"x.topk({draw.size(1, min(x.shape[axis], 4096))}, {axis}).values"


_UNARY = "exp log sqrt rsqrt tanh erf erfc sin cos sigmoid log1p expm1 reciprocal floor ceil trunc round isnan isinf"
_UNARY += " log2 log10 tan exp2"
_POOLS = ("max", "avg", "adaptive_max", "adaptive_avg")
_ACTIVATIONS = "relu gelu silu elu softplus leaky_relu hardswish mish"

# The operations that a chain puts before and after another.
CHAINED: list[Operation] = [
    *_on("float", *_each("relu gelu silu tanh", lambda name, draw, x: f"F.{name}(x)")),
    *_on("number", *_each("+ * + -", lambda name, draw, x: f"x {name} {draw.other(x)}")),
    *_on("number", lambda draw, x: f"x.sum({draw.axis(x)})", _concat, _slice),
    *_on("float", lambda draw, x: "x.softmax(-1)", lambda draw, x: _norm("rms_norm", draw, x)),
    lambda draw, x: "x.float() + 1",
    lambda draw, x: f"x.permute{draw.permutation(x.ndim)}.contiguous() * x.new_ones(())",
]

OPERATIONS: list[Operation] = [
    *_on(
        "float",
        *_each(_UNARY, lambda name, draw, x: f"x.{name}()"),
        *_each(_ACTIVATIONS, lambda name, draw, x: f"F.{name}(x)"),
        *_each("div atan2 fmax fmin", lambda name, draw, x: f"x.{name}({draw.other(x)})"),
        lambda draw, x: f"x.abs() ** {draw.one('2', '3', '0.5', '1.7', draw.other(x))}",
        lambda draw, x: f"x * torch.arange({x.shape[-1]}, device=x.device).sin()",
        *_each("softmax log_softmax logsumexp", lambda name, draw, x: f"x.{name}({draw.axis(x)})"),
        *_each("softmax mean", lambda name, draw, x: f"x.{name}({draw.axis(x)})"),
        *_each("mean norm", lambda name, draw, x: f"x.{name}(dim={draw.axes(x)})"),
        *_each("var std var_mean", _variance),
        lambda draw, x: "x.round(decimals=1)",
        lambda draw, x: f"F.normalize(x, dim={draw.axis(x)})",
        *_each("prod cumprod", _running_product),
        *_each("layer_norm rms_norm", _norm),
        *_each("group_norm batch_norm", _channel_norm),
        *_each(" ".join(f"{kind}_pool{rank}d" for kind in _POOLS for rank in (1, 2, 3)), _pool),
        lambda draw, x: f"F.adaptive_{draw.one('avg', 'max')}_pool2d(x, 1)",
        *_each("pointwise patches depthwise", _convolution),
        lambda draw, x: f"F.interpolate(x, scale_factor=2, mode='{draw.one('nearest', 'linear', 'bilinear')}')",
        *_each("linear linear matmul batched vector", _product),
        _baddbmm,
        *_each("index_reduce", _scatter_rows),
        *_each("plain causal biased", _attention),
        lambda draw, x: f"F.embedding({draw.indices([draw.size(1, 64), draw.size(1, 4096)], x.shape[0])}, x)",
        lambda draw, x: f"x.float().histc({draw.size(4, 4096)}, -3, 3)",
    ),
    *_on(
        "number",
        *_each("neg abs sign", lambda name, draw, x: f"x.{name}()"),
        *_each("+ - * < <= > >= == !=", lambda name, draw, x: f"x {name} {draw.other(x)}"),
        *_each("maximum minimum", lambda name, draw, x: f"x.{name}({draw.other(x)})"),
        *_each("remainder fmod floor_divide", lambda name, draw, x: f"x.{name}({draw.other(x)}.abs() + 1)"),
        lambda draw, x: "x.clamp(0, 6)",
        *_each("sum sum amax amin", lambda name, draw, x: f"x.{name}({draw.axes(x)})"),
        *_each("argmax argmin max min", lambda name, draw, x: f"x.{name}({draw.axis(x)})"),
        *_each("argmax max", lambda name, draw, x: f"x.{name}()"),
        lambda draw, x: f"x.select({draw.axis(x)}, -1) + 1",
        *_each("cumsum cumsum cummax cummin", lambda name, draw, x: f"x.{name}({draw.axis(x)})"),
        lambda draw, x: f"x.sort(dim={draw.axis(x)}, descending={draw.one(False, True)}, stable=True)",
        lambda draw, x: f"x.sort({draw.axis(x)}).values",
        _top,
        *_each("scatter_add scatter_reduce", _scatter),
        *_each("index_add", _scatter_rows),
        _slice,
    ),
    *_on("integer", *_each("<< >>", lambda name, draw, x: f"x {name} {draw.one(1, 3, 4)}"), _integer_product),
    *_on("integer", lambda draw, x: "x.contiguous().view(torch.uint8) >> 4"),
    *_each("int8 int4 fp8 fp8_v2", _quantised_product),
    *_each("bf16 fp8", _grouped_product),
    *_on("integer", *_each("left right", lambda name, draw, x: f"x.bitwise_{name}_shift({draw.other(x)} % 4)")),
    *_on("bits", *_each("& | ^", lambda name, draw, x: f"x {name} {draw.other(x)}"), lambda draw, x: "~x"),
    *_each("any all", lambda name, draw, x: f"x.{name}({draw.axis(x)})"),
    lambda draw, x: "x.logical_not()",
    lambda draw, x: f"torch.where({draw.other(x, torch_bool)}, x, {draw.other(x)})",
    lambda draw, x: f"x.masked_fill({draw.other(x, torch_bool)}, 0)",
    lambda draw, x: f"x.to(torch.{draw.one('float32', 'bfloat16', 'float16', 'int32', 'int64')}, copy=True)",
    lambda draw, x: "torch.full_like(x, 1)",
    *[lambda draw, x: f"x.permute{draw.permutation(x.ndim)}.clone(memory_format=torch.contiguous_format)"] * 2,
    lambda draw, x: f"x.repeat({[draw.one(1, 1, 2, 3) for _ in x.shape]})",
    lambda draw, x: f"x.flip({draw.axes(x)})",
    lambda draw, x: f"x.roll({draw.one(1, 4, 64)}, {draw.axis(x)})",
    lambda draw, x: f"x.{draw.one('tril', 'triu')}()",
    lambda draw, x: f"F.pad(x, {[draw.one(0, 1, 3, 8) for _ in range(draw.one(2, 4))]})",
    lambda draw, x: f"torch.stack([x, {draw.like(x, *x.shape)}], {draw.one(0, -1, draw.axis(x))})",
    lambda draw, x: f"torch.mul(*x.chunk(2, {draw.axis(x)}))",
    lambda draw, x: f"x.select_scatter({draw.like(x, *x.shape[:-1])}, -1, 0)",
    lambda draw, x: f"x.masked_scatter({draw.other(x, torch_bool)}, {draw.like(x, x.numel())})",
    lambda draw, x: f"x.unfold({draw.axis(x)}, 4, {draw.one(1, 2, 4)}).sum(-1)",
    lambda draw, x: f"x.contiguous().as_strided([{x.numel() // 4}, 3], [4, 1]) * 2",
    _concat,
    _slice_scatter,
    *_each("index_select index", _index_select),
    _gather,
    *_each("scatter", _scatter),
    *_each("index_copy", _scatter_rows),
]
