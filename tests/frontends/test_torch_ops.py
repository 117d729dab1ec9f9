"""Each ATen op that opfuse translates gives eager torch's result, with its type and strides."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def floats(*shape):
    return lambda: torch.randn(shape)


def integers(low, high, *shape, dtype=torch.int64):
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def given(*rows, dtype=None):
    return lambda: torch.tensor(rows, dtype=dtype)


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


X, CUBE, Q = floats(5, 6), floats(4, 5, 6), floats(2, 4, 7, 16)
SPECIAL = given([3, math.nan, -0.0, 0, 3, -math.inf], [1, 1, math.inf, -2.5, 2.5, 0.5])
CASES = {
    "unary": (lambda x: (-x, x.abs().log(), x.exp(), x.abs().sqrt(), x.abs().rsqrt(), x.tanh(), x.erf(), x.erfc()), X),
    "activations": (lambda x: (x.sin(), x.cos(), x.sigmoid(), x.relu(), F.silu(x), F.gelu(x), F.leaky_relu(x)), X),
    "scalars": (lambda x: (2 - x, 3 / x, x**3, 2**x, x.add(x, alpha=3), x.sub(2, alpha=0.5), x.clamp(-1, 0.5)), X),
    "promotion": (
        lambda x, n: (x * n, n / 2, n + 0.5, n.exp(), n > 0.5, x < n, n.int() + n, (n > 0) + (x > 0)),
        X,
        integers(-4, 4, 6),
    ),
    "division": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a % 2.5),
        integers(-9, 9, 6, 4),
        given(3, -2, 1, -7),
    ),
    "logic": (
        lambda n, x: (n & 3, n | n.flip(0), n ^ 5, ~n, n.logical_and(x), x.logical_not(), ~(x > 0)),
        integers(-4, 4, 6),
        X,
    ),
    "special values": (
        lambda x: (x.floor(), x.ceil(), x.trunc(), x.sign(), x.isnan(), x.isinf(), x.nan_to_num(), x.bool()),
        SPECIAL,
    ),
    "roots": (lambda x: (x**0.5, x**-0.5), SPECIAL),
    "selects": (
        lambda x: (x.masked_fill(x > 0, -math.inf), x.where(x > 0, 2), x.tril(), x.triu(1), x.maximum(x[0])),
        X,
    ),
    "views": (
        lambda x: (x[1:, ::2] + 1, x[-1] * 2, -x[:, None, -3:], x.mT.reshape(4, -1) + 1, x.flip(0, 2), -x[:0]),
        CUBE,
    ),
    "pieces": (
        lambda x: (
            math.prod(x.chunk(2, -1)),
            sum(x.unbind(1)),
            torch.stack([x, x], 1),
            x.repeat(2, 1, 1),
            x.roll(2, 1),
        ),
        CUBE,
    ),
    "cat": (lambda x, n: (torch.cat([x, n, x[:0]]), torch.cat([x.new_tensor([]), x], -2)), X, integers(0, 5, 2, 6)),
    "creation": (
        lambda x: (
            x.new_ones(3),
            torch.zeros_like(x),
            x + torch.arange(len(x), 0, -1, device=x.device)[:, None],
            torch.arange(0.5, 2, 0.25, device=x.device),
            torch.arange(-1.5, 6, 2.5, dtype=torch.int32, device=x.device),
            x[0, :2] * x.new_tensor([1, 2]),
        ),
        X,
    ),
    "padding": (lambda x: (F.pad(x, (1, 2)), F.pad(x, (-1, 2, 3, -2), value=7.0)), CUBE),
    "index": (
        lambda x, i, j: (x[i], x[:, i], x[i, j], x[i, :, j], x[:, i, j], x[..., j]),
        CUBE,
        integers(-4, 4, 2, 3),
        integers(-4, 4, 3),
    ),
    "gathers": (
        lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), F.embedding(i, x), x.take_along_dim(i[:1], 1)),
        X,
        integers(0, 5, 3, 4),
    ),
    "gathers of rank 0": (
        lambda x, i: (x[0].gather(0, i), x[0].gather(0, i[0]), x.gather(0, i[1] + 2), x[None].gather(1, i[:0])),
        floats(3),
        given(0, 0),
    ),
    "puts": (
        lambda x, i: (
            assigned(x, i, 1.5),
            assigned(x, (..., i), x[..., :2]),
            assigned(x, (i, slice(None), i), x[0, :, 0]),
            assigned(x, x > 0, 0.0),
            x.index_copy(1, i.abs(), x[:, :2] * 2),
        ),
        CUBE,
        given(-1, 2),
    ),
    "slices assigned": (
        lambda x: (assigned(x, (-1, slice(1, None, 2)), 3.0), assigned(x, (..., slice(-2, None)), x[..., :2])),
        CUBE,
    ),
    "scatter": (
        lambda x, i: (x.scatter(1, i, x * 2), x.scatter(0, i, -1.0), F.one_hot(i, 7)),
        X,
        given([0, 4, 2], [3, 1, 0]),
    ),
    "products": (
        lambda a, b: (
            a @ b.T,
            b @ b[0],
            b[0] @ b[1],
            F.linear(a, b, b[:, 0]),
            torch.baddbmm(a[..., :5], a, a.mT, beta=2, alpha=3),
        ),
        CUBE,
        X,
    ),
    "reductions": (
        lambda x: (
            x.sum(),
            x.sum((0, -1), True),
            x.prod(1),
            x.mean(),
            x.mean(1),
            x.amax(0),
            x.min(),
            (x > 0).sum(0),
            (x > 1).any(1),
            (x > -1).all(2),
            (x > 0).any(()),
            x.var(1),
            x.var(correction=x.shape[0]),
            x.std(correction=0),
            x.logsumexp(0),
        ),
        CUBE,
    ),
    "positions": (lambda x: (x.argmax(), x.argmin(1, True), *x.max(0), *x.min(1, True)), X),
    "norms": (
        lambda x, w: (
            F.layer_norm(x, [6], w, w),
            F.layer_norm(x, [5, 6]),
            F.rms_norm(x, [6], w),
            x.softmax(1),
            x.log_softmax(-1),
        ),
        CUBE,
        floats(6),
    ),
    "batch norm": (lambda x, w: (F.batch_norm(x, w, w * w, -w, w), F.instance_norm(x)), CUBE, floats(5)),
    "scans": (
        lambda x, n: (x.cumsum(0), x.cumprod(-1), n.cumsum(0), (x > 0).cumsum(1)),
        X,
        integers(-9, 9, 70, dtype=torch.int32),
    ),
    "ranking": (
        lambda x: (*x.sort(), *x.sort(dim=0, descending=True, stable=True), *x.topk(2), *x.topk(3, 0, largest=False)),
        X,
    ),
    "attention": (
        lambda q: (
            F.scaled_dot_product_attention(q, q * 2, q, is_causal=True),
            F.scaled_dot_product_attention(q[:, :, :3], q, q, is_causal=True, scale=0.1),
            F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], enable_gqa=True),
            F.scaled_dot_product_attention(q, q, q, q[:, :1, :, :7] > 0.5),
            F.scaled_dot_product_attention(q[0], q[0], q[1], q[0, :, :, :7]),
        ),
        Q,
    ),
}
WITH_SYMBOLIC_SIZES = ["views", "creation", "padding", "index", "puts", "slices assigned", "reductions", "attention"]


def long_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def check(compiler, function, *makers, dynamic=False):
    arguments = [make().to(compiler.device) for make in makers]
    for result, wanted in zip(compiler(function, dynamic)(*arguments), function(*arguments), strict=True):
        torch.testing.assert_close(result, wanted, rtol=2e-5, atol=1e-5, equal_nan=True)
    assert len(compiler.calls) == 1


@pytest.mark.parametrize("name", CASES)
def test_static(compiler, name):
    check(compiler, *CASES[name])


@pytest.mark.parametrize("name", WITH_SYMBOLIC_SIZES)
def test_symbolic(compiler, name):
    check(compiler, *CASES[name], dynamic=True)


def test_results_are_laid_out_as_torch_expects(compiler):
    def function(x):
        return x.permute(2, 0, 1) * 2, x.mT.contiguous(), x[:, :1].mT + 1, (x + 1).expand(2, 4, 5, 6)

    x = CUBE().to(compiler.device)
    assert list(map(long_strides, compiler(function)(x))) == list(map(long_strides, function(x)))


def test_a_negative_index_counts_from_the_end(compiler):
    x, index = (torch.tensor(each, device=compiler.device) for each in ([4, 5, 6], [-1]))
    assert compiler(lambda x, index: x[index])(x, index).tolist() == [6]


def test_addmm_keeps_its_coefficients(compiler):
    a, b, bias = (torch.tensor(each, device=compiler.device) for each in ([[1.0, 2]], [[3.0], [4]], 4.0))
    assert compiler(lambda *given: torch.addmm(*given, alpha=0.5, beta=0.25))(bias, a, b).item() == 6.5
    assert compiler(lambda *given: torch.addmm(*given, alpha=1, beta=0))(bias * math.nan, a, b).item() == 11


def test_a_scalar_that_f16_cannot_hold_is_not_rounded_to_it(compiler):
    def function(x):
        return x * 1e5, x * 1e4 * 1e-8, (x * 1e4) ** 0.3, x.expand(70_000).mean()

    x = torch.tensor([0.25], dtype=torch.float16, device=compiler.device)
    for result, wanted in zip(compiler(function)(x), function(x), strict=True):
        torch.testing.assert_close(result, wanted, rtol=1e-3, atol=0)


def test_a_step_that_f16_cannot_hold_is_not_rounded_to_it(compiler):
    def function(x):
        return x.mean(), x.var(), x / x.float().sum()

    x = torch.tensor([100.0, 300] * 500, dtype=torch.float16, device=compiler.device)
    for result, wanted in zip(compiler(function)(x), function(x.float()), strict=True):
        torch.testing.assert_close(result, wanted.half(), rtol=1e-3, atol=0)


def test_attention_in_f16_with_a_tensor_for_its_scale_is_one_kernel(compiler):
    q, scale = Q().half().to(compiler.device), torch.tensor(0.25, device=compiler.device)
    compiler(lambda q, scale: (q @ q.mT * scale).softmax(-1) @ q)(q, scale)
    assert compiler.kernels()["attention"] == 1


def test_rounding_keeps_the_sign_of_zero(compiler):
    def function(x):
        return 1 / torch.stack([x.floor(), x.ceil(), x.trunc()])

    x = torch.tensor([-0.0, -0.5, 0.5, 0], device=compiler.device)
    assert torch.equal(compiler(function)(x), function(x))
