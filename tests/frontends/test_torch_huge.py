"""Tensors of more than 2^32 elements, whose offsets overflow a kernel that computes them in 32 bits.

Each function treats the slices along one axis separately, so eager torch checks a few of them, from first to last.
"""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

COUNT = 2**32 + 2**24
NEEDED_BYTES = 50 << 30


def weight(x, *shape):
    generator = torch.Generator(x.device).manual_seed(0)
    return torch.randn(shape, generator=generator, device=x.device).to(x.dtype) / math.sqrt(shape[-1])


def heads(x):
    return x.transpose(1, 2)


# name: (the shape, with -1 for the axis of the slices; that axis of the result; the function; its weight's shape)
CASES = {
    "map": ((-1, 4096), 0, lambda x, w: (x + w).relu(), (4096,)),
    "map of odd rows": ((-1, 1023), 0, lambda x, w: x[:, 1:] * w, (1022,)),
    "transpose": ((-1, 1000), 1, lambda x, w: (x * w).T.contiguous(), (1000,)),
    "to channels last": ((-1, 3, 4096), 0, lambda x, w: (x * w).transpose(1, 2).contiguous(), (3, 1)),
    "concat": ((-1, 100), 0, lambda x, w: torch.cat([x, x[:, :7] * w], 1), (7,)),
    "gather": ((-1, 512), 0, lambda x, w: x[:, w.argsort(stable=True)], (512,)),
    "sums of rows": ((-1, 197), 0, lambda x, w: (x.float() * w).sum(1), (197,)),
    "sums of columns": ((300, -1), 0, lambda x, w: (x.float() * w).sum(0), (300, 1)),
    "softmax of long rows": ((-1, 50257), 0, lambda x, w: (x * w).softmax(1), (1,)),
    "softmax of columns": ((-1, 64, 100), 0, lambda x, w: (x * w).softmax(1), (1,)),
    "layer norm": ((-1, 4096), 0, lambda x, w: F.layer_norm(x, (4096,), w, w), (4096,)),
    "cumsum of short rows": ((-1, 33), 0, lambda x, w: (x * w).cumsum(1), (1,)),
    "cumsum of long rows": ((-1, 1000001), 0, lambda x, w: x.float().cumsum(1).to(w.dtype), (1,)),
    "cumsum of columns": ((4099, -1), 1, lambda x, w: x.float().cumsum(0).to(w.dtype), (1,)),
    "cumsum of odd columns": ((-1, 20000, 101), 0, lambda x, w: x.float().cumsum(1).to(w.dtype), (1,)),
    "top-k": ((-1, 128256), 0, lambda x, w: x.topk(50).values * w, (1,)),
    "top-k of short rows": ((-1, 64), 0, lambda x, w: x.topk(4).values * w, (1,)),
    "pooling": ((-1, 8, 56, 56), 0, lambda x, w: F.max_pool2d(x, 3, 2, 1) * w, (1,)),
    "depthwise": ((-1, 8, 56, 56), 0, lambda x, w: F.conv2d(x, w, padding=1, groups=8), (8, 1, 3, 3)),
    "index_add": ((-1, 64, 256), 0, lambda x, w: x[:, :9].index_add(1, w.argsort(stable=True) % 9, x), (64,)),
    "product": ((-1, 512), 0, lambda x, w: x @ w.T + x, (512, 512)),
    "product with an odd result": ((-1, 64), 0, lambda x, w: x @ w.T, (65, 64)),
    "product of few rows": ((-1, 4096), 1, lambda x, w: w @ x.T, (2, 4096)),
    "tiny products": ((-1, 32, 32), 0, lambda x, w: x @ x * w, (1,)),
    "attention": ((-1, 256, 4, 64), 0, lambda x, w: F.scaled_dot_product_attention(*[heads(x)] * 3) * w, (1,)),
    "decode": ((-1, 2048, 4, 128), 0, lambda x, w: F.scaled_dot_product_attention(*map(heads, (x[:, :1], x, x))), (1,)),
}


@pytest.mark.parametrize("name", CASES)
def test_offsets_beyond_32_bits(gpu, name):
    torch.cuda.empty_cache()
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip("needs a CUDA build of torch, and 50 GiB of GPU memory")
    shape, result_axis, function, weight_shape = CASES[name]
    axis, slices = shape.index(-1), COUNT // -math.prod(shape) + 1
    x = torch.randn([slices if size < 0 else size for size in shape], dtype=torch.bfloat16, device="cuda")
    w = weight(x, *weight_shape)
    options = {"strict": True, "target": gpu.target}
    torch.compiler.reset()
    result = torch.compile(function, backend="opfuse", dynamic=False, options=options)(x, w)
    for start in (0, slices // 2, slices * 3 // 4, slices - 2):
        expected = function(x.narrow(axis, start, 2).double(), w.double()).double()
        error = (result.narrow(result_axis, start, 2) - expected).norm() / expected.norm()
        assert error < 2e-2, f"slices {start} and {start + 1} of {slices}"
