"""Scalars, decisions on floats and the strides of results are exactly those of eager torch."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@halves
@pytest.mark.parametrize("kind", ["constant", "float argument", "tensor"])
def test_a_scalar_is_rounded_only_where_eager_rounds_it(compiler, dtype, kind):
    def function(x, s):
        limit = s.to(x.device) if kind == "tensor" else s  # eager's clamp takes no CPU tensor on a GPU
        return x * s, s * x, x / s, x + s, x - s, s - x, x > s, x == s, x.clamp(max=limit), x % s, x.fmod(s)

    x = torch.tensor([3, 100, 1, -1, 1.0078125, -7.25, 0.5, 1000], dtype=dtype, device=compiler.device)
    s = torch.tensor(1.003) if kind == "tensor" else 1.003
    assert_equal(compiler(function, dynamic=kind == "float argument")(x, s), function(x, s))


def test_a_python_scalar_keeps_f32(compiler):
    x = torch.tensor([3, 100], dtype=torch.bfloat16, device=compiler.device)
    assert compiler(lambda x: x * 1.003)(x).tolist() == [3.015625, 100.5]


@pytest.mark.parametrize("divisor", [100_000, 1e5, "host tensor", "device tensor"])
def test_a_scalar_beside_a_product_keeps_f32_in_its_epilogue(compiler, divisor):
    if isinstance(divisor, str):
        divisor = torch.tensor(1e5, device="cpu" if divisor == "host tensor" else compiler.device)
    x, w = (torch.full(shape, 30, dtype=torch.float16, device=compiler.device) for shape in ([2, 3, 8], [8, 8]))
    result = compiler(lambda x, w, divisor: F.linear(x, w) / divisor)(x, w, divisor)
    assert_equal(result, torch.full_like(result, 0.072))
    assert compiler.kernels() == {"gemm": 1}


def test_coefficients_apply_before_rounding(compiler):
    def function(x):
        return torch.add(-x, x, alpha=2), torch.addmm(x, x, x.T / 1024, alpha=2**-10, beta=-32)

    x = torch.full([1, 1], 32768, dtype=torch.float16, device=compiler.device)
    assert_equal(compiler(function)(x), tuple(each.half() for each in function(x.float())))


@halves
@pytest.mark.parametrize("softmax", [lambda s: s.softmax(-1), lambda s: s.float().softmax(-1).to(s.dtype)])
def test_attention_with_an_inexact_scale_is_one_kernel(compiler, dtype, softmax):
    def function(q, mask):
        return softmax(q @ q.mT * 24**-0.5 + mask) @ q

    q, mask = (torch.randn(shape).to(compiler.device, dtype) for shape in ([2, 3, 7, 24], [2, 1, 7, 7]))
    torch.testing.assert_close(compiler(function)(q, mask).float(), function(q.float(), mask), rtol=2e-2, atol=2e-2)
    assert compiler.kernels() == {"attention": 1}


def test_overflow_guards_see_the_overflow(compiler):
    def function(x):
        square = x * x
        return (
            square.isinf(),
            square.isfinite(),
            square.nan_to_num(posinf=0),
            square.float().isinf(),
            square > 7e4 * x.float().sign(),
        )

    x = torch.tensor([300, 200, -256], dtype=torch.float16, device=compiler.device)
    results = compiler(function)(x)
    assert_equal(results, function(x))
    assert results[0].tolist() == [True, False, True] and results[2].tolist() == [0, 40000, 0]


def test_t5s_clamp_in_f16(compiler):
    def function(hidden, update):
        hidden = hidden + update
        largest = torch.finfo(hidden.dtype).max
        limit = torch.where(hidden.isinf().any(), largest - 1000, largest)
        return hidden.clamp(-limit, limit)

    x = torch.tensor([60000, -60000, 1], dtype=torch.float16, device=compiler.device)
    assert compiler(function)(x, x).tolist() == [64512, -64512, 2]


@halves
def test_a_whole_quotient_stays_whole(compiler, dtype):
    def function(x, y):
        return (2 * x / y).int(), (x / y).floor(), x // y, x.div(y, rounding_mode="trunc"), (x / y) % 1

    y = torch.arange(1, 2048).to(compiler.device, dtype)
    assert [each.unique().tolist() for each in compiler(function)(y.clone(), y)] == [[2], [1], [1], [1], [0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_sees_eagers_value(compiler, dtype):
    def function(x, y):
        z = x * y + x
        return z.floor(), z.ceil(), z.trunc(), z.round(), z.frac(), z.sign(), z.long(), z % 3, z.fmod(y), z // 3

    x, y = ((torch.randn(4096) * 6).to(compiler.device, dtype) for _ in range(2))
    assert_equal(compiler(function)(x, y), function(x, y))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_a_remainder_by_a_power_of_two_is_never_negative(compiler, dtype):
    def function(x):
        return x % 1, x % 4, x % 64, x % 6, x % -4

    x = torch.arange(-128, 128).to(compiler.device, dtype)
    assert_equal(compiler(function)(x), function(x))


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (2, 3, 1, 0)])
def test_small_windows_of_a_permuted_tensor_are_slices(compiler, monkeypatch, order):
    def function(x):
        return F.max_pool2d(x, 2), F.avg_pool2d(x, (1, 3), (2, 4)), F.max_pool1d(x[:, 0], 2, 5, dilation=3)

    monkeypatch.setattr("opfuse.frontends.torch.pooling._SMALL", 0)
    x = torch.randint(-9, 9, (3, 2, 7, 13)).mul(3.0).to(compiler.device, torch.bfloat16)
    x = x.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))
    assert_equal(compiler(function)(x), function(x))
    assert not any("kernel.stencil" in str(program.module) for program in compiler.programs)


@halves
def test_a_mean_and_a_variance_are_rounded_once(compiler, dtype):
    def function(x):
        return x == x.mean(-1, keepdim=True), x.var(-1, correction=0)

    x = (torch.arange(128, 250)[:, None] + torch.arange(-3, 4)).to(compiler.device, dtype)
    is_mean, variance = compiler(function)(x)
    assert is_mean.nonzero()[:, 1].tolist() == [3] * len(x) and variance.unique().tolist() == [4]


@halves
@pytest.mark.parametrize("uses_var", [False, True])
def test_a_layer_norm_from_means_is_one_kernel(compiler, dtype, uses_var):
    def function(x, weight):
        centred = x - x.mean(-1, keepdim=True)
        variance = x.var(-1, correction=0, keepdim=True) if uses_var else centred.square().mean(-1, keepdim=True)
        return centred / (variance + 1e-3).sqrt() * weight

    x, weight = (torch.randn(shape).to(compiler.device, dtype) for shape in ([5, 300], [300]))
    torch.testing.assert_close(compiler(function)(x, weight), function(x, weight), rtol=2e-2, atol=2e-2)
    assert compiler.kernels() == {"reduce": 1}


def test_t5s_position_buckets(compiler):
    def function(distance):
        return (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()

    distance = torch.arange(8, 300, device=compiler.device)
    buckets = compiler(function)(distance)
    assert_equal(buckets, function(distance))
    assert buckets[[16 - 8, 32 - 8, 64 - 8]].tolist() == [2, 4, 6]


def test_f32_overflows_along_a_chain(compiler):
    assert compiler(lambda x: x.exp().log())(torch.tensor([100.0], device=compiler.device)).item() == math.inf


def channels_last(*shape):
    return lambda: torch.randn(shape).contiguous(memory_format=torch.channels_last)


LAYOUTS = {
    "gaps": (lambda x: x.new_empty_strided(x.shape, (8, 1)).copy_(x), lambda: torch.randn(3, 4)),
    "gaps of a symbolic size": (
        lambda x: x.new_empty_strided(x.shape, (2, 2 * len(x) + 1)).copy_(x),
        lambda: torch.randn(3, 4),
    ),
    "gaps that as_strided reads around": (
        lambda x: x.new_empty_strided(x.shape, (8, 1)).copy_(x).as_strided((2, 2), (16, 1)) + 1,
        lambda: torch.randn(3, 4),
    ),
    "windows by as_strided": (lambda x: x.neg().as_strided((4, 5), (2, 1)) + 1, lambda: torch.randn(3, 4)),
    "axes of size 1": (lambda x: x.permute(2, 0, 1).clone(), lambda: torch.randn(3, 4, 1)),
    "one channel": (lambda x: x.clone(memory_format=torch.channels_last), lambda: torch.randn(2, 1, 4, 5)),
    "no elements": (lambda x: x.new_empty_strided((0, 3), (1, 7)), lambda: torch.randn(3)),
    "roll": (lambda x: x.roll(1, 2), channels_last(2, 3, 4, 5)),
    "roll of a transpose": (lambda x: x.roll(-7, 1) + x.roll(5, -1), lambda: torch.randn(5, 3).T),
    "roll on two axes": (lambda x: x.roll((1, -2), (1, 3)), channels_last(2, 3, 4, 5)),
    "channel shuffle": (lambda x: F.channel_shuffle(x, 2), channels_last(2, 4, 3, 5)),
    "logic": (lambda x: x[:, :1].logical_and(x[0].mT), lambda: torch.randn(4, 4, 4)),
    "pad": (lambda x: F.pad(x, (1, 1)), channels_last(2, 3, 4, 5)),
    "cat": (lambda x: torch.cat([x, x], 1), channels_last(2, 3, 4, 5)),
}


@pytest.mark.filterwarnings("ignore:opfuse leaves")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_results_have_eagers_strides(compiler, name, dynamic):
    function, make = LAYOUTS[name]
    x = make().to(compiler.device)
    result, expected = compiler(function, dynamic, strict="as_strided" not in name)(x), function(x)
    assert_equal(result, expected)
    assert result.stride() == expected.stride() and compiler.calls


def test_symbolic_strides_follow_the_sizes(compiler):
    function, _ = LAYOUTS["gaps of a symbolic size"]
    compiled = compiler(function, dynamic=True)
    for x in (torch.randn(shape).to(compiler.device) for shape in ([3, 4], [5, 7])):
        assert compiled(x).stride() == function(x).stride() and torch.equal(compiled(x), x)
    assert len(compiler.programs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floor_division_of_special_and_distant_numbers(compiler, dtype):
    special = torch.tensor([0, 1, 3, 0.1, 6e4, 1e-7, 1e-30, 1e30, torch.inf, torch.nan])
    pairs = torch.cartesian_prod(*[torch.cat([special, -special])] * 2).T
    spread = torch.randn(2, 4096) * 2.0 ** torch.randint(-10, 11, (2, 4096))
    a, b = torch.cat([pairs, spread], 1).to(dtype)
    result = compiler(torch.floor_divide)(a.to(compiler.device), b.to(compiler.device)).cpu()
    expected = (a.float() // b.float()).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result[expected == 0].signbit(), expected[expected == 0].signbit())
