"""The interpreter is everything else's judge, so torch judges it."""

import math

import numpy as np
import pytest

import opfuse
from opfuse.dialects.opf.movement import SCATTER_KINDS
from opfuse.program import entry_function
from opfuse.reference.interpreter import interpret
from tests.programs import as_tuple, random, trace

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, Y, ROW = random("3x5x8xf64"), random("3x5x8xf64", 1), random("8xf64", 2)
WHOLE, DIVISOR = random("40xi64"), random("40xi64", 1) | 1


def agree(body, expected, *arguments):
    ours = interpret(entry_function(opfuse.parse(trace(body, *arguments))), arguments, exact=True)
    theirs = as_tuple(expected(*map(torch.from_numpy, arguments)))
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.shape == tuple(other.shape)
        np.testing.assert_allclose(mine, other.numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "name",
    [
        *("neg", "abs", "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos"),
        *("tan", "floor", "ceil", "trunc", "round", "sigmoid", "relu", "silu", "gelu"),
    ],
)
def test_unary(name):
    x = np.append(X, [np.nan, 0, 30, -30, 0.5, 1.5, -2.5])
    agree(lambda ops, x: getattr(ops, name)(x), getattr(torch, name, None) or getattr(F, name), x)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min"])
def test_binary(name):
    expected = getattr(torch, {"rem": "fmod", "max": "maximum", "min": "minimum"}.get(name, name))
    agree(lambda ops, a, b: getattr(ops, name)(a, b), expected, X, np.append(ROW[:7], np.nan))


PAIRS = {
    "tanh gelu": (lambda ops, x: ops.gelu(x, approximate="tanh"), lambda x: F.gelu(x, approximate="tanh"), X),
    "integer div": (
        lambda ops, a, b: ops.div(a, b),
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        WHOLE,
        DIVISOR,
    ),
    "integer rem": (lambda ops, a, b: ops.rem(a, b), torch.fmod, WHOLE, DIVISOR),
    "integer pow": (lambda ops, a, b: ops.pow(a, b), torch.pow, WHOLE, DIVISOR),
    "shifts": (
        lambda ops, a, b: (ops.shift_left(a, b), ops.shift_right(a, b), ops.shift_right_logical(a, b)),
        lambda a, b: (a << b, a >> b, (a.view(torch.uint8) >> b.view(torch.uint8)).view(torch.int8)),
        np.array([[-128], [-77], [1], [127]], np.int8),
        np.array([-128, -1, 0, 1, 7, 8, 9, 32, 65], np.int8),
    ),
    "bits": (
        lambda ops, a, b: ops.xor(ops.and_(a, ops.not_(b)), ops.or_(a, b)),
        lambda a, b: (a & ~b) ^ (a | b),
        WHOLE,
        DIVISOR,
    ),
    "select": (
        lambda ops, a, b: ops.select(ops.compare(a, b, predicate="le"), a, b),
        lambda a, b: torch.where(a <= b, a, b),
        X,
        ROW,
    ),
    "casts": (
        lambda ops, x: (ops.cast(x, to="bf16"), ops.cast(x, to="i8")),
        lambda x: (x.bfloat16().double(), x.char()),
        9 * X,
    ),
    "views": (
        lambda ops, x: ops.reshape(
            ops.slice(ops.transpose(x, perm=[2, 0, 1]), axis=0, start=1, step=3), type="9x5xf64"
        ),
        lambda x: x.permute(2, 0, 1)[1::3].reshape(9, 5),
        X,
    ),
    "concat": (lambda ops, a, b: ops.concat(a, b, a, axis=1), lambda a, b: torch.cat([a, b, a], 1), X, Y),
    "take": (lambda ops, x, at: ops.take(x, at, axis=1), lambda x, at: x[:, at], X, np.array([[4, 0], [1, 1]])),
    "take_along": (
        lambda ops, x, at: ops.take_along(x, at, axis=2),
        lambda x, at: x.gather(2, at),
        X,
        abs(random("3x5x2xi64")) % 8,
    ),
    "put": (
        lambda ops, x, at, y: ops.put(x, at, y, axis=1),
        lambda x, at, y: x.index_copy(1, at, y),
        X,
        np.array([4, 0]),
        Y[:, :2],
    ),
    "scatter_reduce": (
        lambda ops, x, at, y: [ops.scatter_reduce(x, at, y, axis=1, kind=kind) for kind in SCATTER_KINDS],
        lambda x, at, y: tuple(
            x.scatter_reduce(1, at.expand_as(y), y, each) for each in ("sum", "prod", "amax", "amin")
        ),
        X[:, :4],
        abs(random("3x5x1xi64")) % 4,
        Y,
    ),
    "depthwise convolution": (
        lambda ops, x, w: ops.reduce_window(x, w, kind="sum", axes=[2], window=[3], dilations=[2], padding=[3, 3]),
        lambda x, w: F.conv1d(x, w.transpose(0, 1), padding=3, dilation=2, groups=5),
        X,
        Y[:1, :, :3],
    ),
    "pooling": (
        lambda ops, x: [
            ops.reduce_window(x, kind=kind, axes=[1, 2], window=[2, 3], strides=[2, 3], padding=[1, 1, 0, 0])
            for kind in ("max", "min", "argmax")
        ],
        lambda x: (
            F.max_pool2d(x, (2, 3), padding=(1, 0)),
            -F.max_pool2d(-x, (2, 3), padding=(1, 0)),
            F.unfold(F.pad(x, (0, 0, 1, 1), value=-9)[:, None], (2, 3), stride=(2, 3)).argmax(1).view(3, 3, 2),
        ),
        X.round(),
    ),
    "reduce": (
        lambda ops, x: [
            ops.reduce(x, kind=kind, axes=[1]) for kind in ("sum", "prod", "max", "min", "argmax", "argmin")
        ],
        lambda x: (x.sum(1), x.prod(1), x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)),
        X,
    ),
    "matmul": (
        lambda ops, a, b, v: (ops.matmul(a, b), ops.matmul(a, v)),
        lambda a, b, v: (a @ b, a @ v),
        X,
        random("2x1x8x4xf64"),
        ROW,
    ),
    "softmax": (lambda ops, x: ops.softmax(x, axis=1), lambda x: x.softmax(1), X),
    "rms_norm": (lambda ops, x, w: ops.rms_norm(x, w, eps=0.1), lambda x, w: F.rms_norm(x, [8], w, 0.1), X, ROW),
    "layer_norm": (
        lambda ops, x, w, b: ops.layer_norm(x, w, b, eps=0.1),
        lambda x, w, b: F.layer_norm(x, [8], w, b, 0.1),
        X,
        ROW,
        Y[0, 0],
    ),
    "scans": (
        lambda ops, x: (ops.cumsum(x, axis=1, reverse=True, exclusive=True), ops.cumprod(x, axis=0), ops.cumsum(x)),
        lambda x: (x.flip(1).cumsum(1).flip(1) - x, x.cumprod(0), x.flatten().cumsum(0)),
        X,
    ),
    "running extremes": (
        lambda ops, x: (*ops.cummax(x, axis=1), *ops.cummin(x, axis=0)),
        lambda x: (*x.cummax(1), *x.cummin(0)),
        np.array([[1, 3, 3, np.nan, 5, np.nan], [1, -np.inf, 3, 2, 3, 0], [0, -np.inf, 4, 4, np.nan, 0]]),
    ),
    "sort": (
        lambda ops, x: (*ops.sort(x, axis=0), *ops.sort(x, axis=0, descending=True)),
        lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)),
        np.append(WHOLE, [np.nan, -0.0, 0.0, np.nan]),
    ),
    "topk": (lambda ops, x: ops.topk(x, k=3), lambda x: tuple(x.topk(3)), X),
}


@pytest.mark.parametrize("name", PAIRS)
def test_op(name):
    agree(*PAIRS[name])


def rotate(x, positions, theta, interleaved=False):
    """Rope as a product of complex numbers."""
    half = x.shape[-1] // 2
    turn = torch.polar(
        torch.ones((), dtype=x.dtype), positions[..., None, None] * theta ** -(torch.arange(half).double() / half)
    )
    if interleaved:
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2)
    turned = torch.complex(x[..., :half], x[..., half:]) * turn
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(interleaved):
    def body(ops, x, positions):
        return ops.rope(x, positions, theta=100.0, interleaved=interleaved)

    agree(body, lambda x, positions: rotate(x, positions, 100.0, interleaved), X, np.array([7, 0, 300]))


def sdpa(q, k, v, **options):
    heads_first = (each.transpose(-3, -2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(-3, -2)


Q, K, V = random("2x5x6x8xf64"), random("2x9x2x8xf64", 1), random("2x9x2x4xf64", 2)
SEES = torch.ones(5, 9, dtype=torch.bool)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({"scale": 0.7}, {"scale": 0.7}),
        ({"causal": "top_left"}, {"is_causal": True}),
        ({"causal": "bottom_right"}, {"attn_mask": SEES.tril(4)}),
        ({"causal": "bottom_right", "window": 3}, {"attn_mask": SEES.tril(4).triu(2)}),
    ],
)
def test_attention(ours, theirs):
    agree(lambda ops, *qkv: ops.attention(*qkv, **ours), lambda *qkv: sdpa(*qkv, **theirs), Q, K, V)


@pytest.mark.parametrize("mask", [random("6x1x9xf64"), random("2x1x5x9xi1") | np.eye(5, 9, dtype=bool)])
def test_attention_masks(mask):
    agree(
        lambda ops, *operands: ops.attention(*operands),
        lambda q, k, v, mask: sdpa(q, k, v, attn_mask=mask),
        Q,
        K,
        V,
        mask,
    )


def test_softcap_rope_and_lse():
    def expected(q, k, v):
        q, k = rotate(q, torch.arange(4, 9), 50.0), rotate(k, torch.arange(9), 50.0)
        scores = 2 * torch.tanh(torch.einsum("bshd,bthd->bsht", q, k.repeat_interleave(3, 2)) / math.sqrt(8) / 2)
        return torch.einsum("bsht,bthe->bshe", scores.softmax(-1), v.repeat_interleave(3, 2)), scores.logsumexp(-1)

    types = ["2x5x6x4xf64", "2x5x6xf32"]
    agree(lambda ops, *qkv: ops.attention(*qkv, softcap=2.0, rope_theta=50.0, type=types), expected, Q, K, V)


def test_packed_and_paged_attention():
    q_starts, k_starts = np.array([[0, 2, 5], [0, 3, 9]], np.int32)

    def expected(q, k, v, *_):
        first = sdpa(q[:2], k[:3], v[:3], attn_mask=SEES[:2, :3].tril(1))
        return torch.cat([first, sdpa(q[2:], k[3:], v[3:], attn_mask=SEES[:3, :6].tril(3))])

    agree(
        lambda ops, *all: ops.varlen_attention(*all, causal="bottom_right"),
        expected,
        Q[0],
        K[0],
        V[0],
        q_starts,
        k_starts,
    )

    pools = [
        np.concatenate([each[0].reshape(3, 3, 2, -1)[::-1], np.full((1, 3, 2, each.shape[-1]), np.nan)])
        for each in (K, V)
    ]
    table, lengths = np.array([[2, 3], [1, 0]], np.int32), np.array([3, 6], np.int32)
    dense = expected(*(torch.from_numpy(each[0]) for each in (Q, K, V)))
    agree(
        lambda ops, *all: ops.paged_attention(*all, causal="bottom_right"),
        lambda *_: dense,
        Q[0],
        *pools,
        q_starts,
        table,
        lengths,
    )


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (5, 1.0), (0, 0.6), (12, 0.8), (1, 0.0)])
def test_sample(top_k, top_p):
    def expected(logits, u, temperature, *_):
        ranked, order = (logits / temperature[:, None]).sort(descending=True)
        ranked[:, top_k or 50 :] = -math.inf
        mass = ranked.softmax(-1)
        mass[:, 1:] *= (mass.cumsum(-1) - mass < top_p)[:, 1:]
        running = torch.zeros_like(mass).scatter(1, order, mass).cumsum(-1)
        return (running > u[:, None] * running[:, -1:]).int().argmax(-1)

    settings = np.linspace(0, 0.99, 30), np.linspace(0.5, 2, 30), np.full(30, top_k), np.full(30, top_p)
    agree(lambda ops, *all: ops.sample(*all), expected, random("30x50xf64"), *settings)
