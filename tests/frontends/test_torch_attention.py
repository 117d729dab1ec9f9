"""`scaled_dot_product_attention` arrives whole, whichever kernel torch would pick for it."""

import pytest

import opfuse

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


def attentions(module):
    return [op for op in module.walk() if op.name.endswith(".attention")]


def every_form(q, k, v, bias, visible):
    """Takes q [2, 4, 5, 12], k [2, 4, 7, 12], v [2, 4, 7, 20], bias [5, 7, 4] and visible [2, 1, 1, 7]."""
    q5, k5, v5 = (torch.stack([x, x * 2, -x]) for x in (q, k, v))
    return [
        sdpa(q, k, v, bias.permute(2, 0, 1)[None]),
        sdpa(q, k, v, visible[..., :1].expand(-1, -1, q.shape[2], k.shape[2]), scale=0.3),
        sdpa(q, k[:1], v[:1], visible),
        sdpa(q, k[:, :2], v[:, :1], is_causal=True, enable_gqa=True),
        sdpa(q[:, :1], k, v),
        sdpa(q[0, 0], k[0, 0], v[0, 0], bias[..., 0]),
        sdpa(q[0], k, v[0], visible),
        sdpa(q5, k5, v5, visible),
        sdpa(q5, k, v5, bias[None, None, None, ..., 0]),
    ]


def operands(device, dtype):
    shapes = (2, 4, 5, 12), (2, 4, 7, 12), (2, 4, 7, 20), (5, 7, 4)
    visible = torch.arange(7, device=device) < torch.tensor([7, 4], device=device).view(2, 1, 1, 1)
    return [*(torch.randn(shape, device=device).to(dtype) for shape in shapes), visible]


@pytest.mark.parametrize("dtype, dynamic", [(torch.bfloat16, False), (torch.float32, True)])
@pytest.mark.sampled
def test_every_form_is_one_attention_in_its_own_type(compiler, dtype, dynamic):
    given = operands(compiler.device, dtype)
    results, expected = compiler(every_form, dynamic)(*given), every_form(*given)
    tolerance = 3e-2 if dtype is torch.bfloat16 else 1e-5
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=tolerance, check_stride=True)
    found = attentions(compiler.calls[-1].module)
    assert len(found) == len(results) and "gemm" not in compiler.kernels()
    assert {str(op.q.type.element_type) for op in found} == {"bf16" if dtype is torch.bfloat16 else "f32"}


def test_from_torch():
    module, _ = opfuse.from_torch(every_form, operands("cpu", torch.float16))
    assert len(attentions(module)) == 9 and "f32>" not in str(module)


def test_inside_multi_head_attention_under_autocast(compiler):
    layer = torch.nn.MultiheadAttention(24, 2).to(compiler.device).eval()
    x, bias = torch.randn(5, 3, 24, device=compiler.device), torch.randn(5, 5, device=compiler.device).T

    def model(x):
        with torch.autocast(compiler.device, torch.bfloat16):
            return layer(x, x, x, attn_mask=bias, need_weights=False)[0]

    torch.testing.assert_close(compiler(model)(x), model(x), atol=3e-2, rtol=3e-2)
    assert [str(op.q.type.element_type) for op in attentions(compiler.calls[-1].module)] == ["bf16"]


def test_dropout_stays_in_torch(compiler):
    q = torch.randn(1, 2, 5, 8, device=compiler.device)
    with pytest.warns(UserWarning, match="scaled_dot_product_attention.* it has dropout"):
        dropped = compiler(lambda q: sdpa(q, q, q, dropout_p=0.5) * 2, strict=False)(q)
    assert dropped.isfinite().all() and not torch.allclose(dropped, sdpa(q, q, q) * 2, atol=1e-2)


def test_an_update_that_needs_gradients_keeps_them(compiler):
    def update(total, q):
        total += sdpa(q, q, q)

    q = torch.randn(1, 2, 5, 8, device=compiler.device, requires_grad=True)
    total = torch.zeros_like(q)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="needs gradients"):
            compiler(update, strict=False)(total, q)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), q) for each in (total, sdpa(q, q, q))))
