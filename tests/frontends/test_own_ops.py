"""`torch.ops.opfuse.*` agree with plain torch in eager mode, and fuse with their neighbours when compiled."""

import pytest

from opfuse import OpfuseError

torch = pytest.importorskip("torch")
pytest.importorskip("opfuse.torch_ops")
ops = torch.ops.opfuse


def plain(q, k, v, window=1000, sinks=None):
    """Causal attention of one sequence, as [tokens, heads, width]."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("shd,thd->hst", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(((behind < 0) | (behind >= window)).to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hst,the->she", scores.softmax(-1)[..., : len(k)], v)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_three_layouts(compiler):
    device = compiler.device
    q, k, v, sinks = (torch.randn(shape, device=device) for shape in [(5, 4, 16), (12, 2, 16), (12, 2, 8), (4,)])
    options = {"sinks": sinks, "causal": "bottom_right", "window": 5}
    expected = torch.cat([plain(q[:2], k[:4], v[:4], 5, sinks), plain(q[2:], k[4:], v[4:], 5, sinks)])
    starts, table = ints([0, 2, 5], device), ints([[0, 0], [1, 2]], device)
    k_starts, lengths = ints([0, 4, 12], device), ints([4, 8], device)

    def layouts(q, k, v):
        return (
            ops.attention(q[None, 2:], k[None, 4:], v[None, 4:], **options)[0],
            ops.varlen_attention(q, k, v, starts, k_starts, **options),
            ops.paged_attention(q, k.view(3, 4, 2, 16), v.view(3, 4, 2, 8), starts, table, lengths, **options),
        )

    for function in (layouts, compiler(layouts)):
        torch.testing.assert_close(function(q, k, v), (expected[2:], expected, expected), atol=1e-5, rtol=1e-5)
    assert compiler.kernels() == {"attention": 3}


def test_a_projection_appends_to_the_cache_that_paged_attention_reads(compiler):
    def step(x, weight, pool, slots, starts, table, lengths):
        rows = (x @ weight).view(-1, 2, 16)
        pool.flatten(0, 1).index_copy_(0, slots, rows)
        return ops.paged_attention(x.view(-1, 4, 16), pool, pool, starts, table, lengths, causal="bottom_right")

    x, weight, pool = (torch.randn(shape, device=compiler.device) / 4 for shape in [(2, 64), (64, 32), (2, 4, 2, 16)])
    indices = [ints(each, compiler.device) for each in ([5, 2], [0, 1, 2], [[1], [0]], [2, 3])]
    indices[0], other = indices[0].long(), pool.clone()
    torch.testing.assert_close(compiler(step)(x, weight, pool, *indices), step(x, weight, other, *indices))
    torch.testing.assert_close(pool, other)
    assert compiler.calls[0]._donations


def test_sample(compiler):
    logits = torch.tensor([[0.1, 0.6, 0.3]] * 4, device=compiler.device).log()
    u, temperature, top_p = torch.tensor([[0.05, 0.75, 0.05, 0.99], [1, 1, 1, 0], [1.0] * 4], device=compiler.device)
    for sample in (ops.sample, compiler(lambda *operands: ops.sample(*operands))):
        assert sample(logits, u, temperature, ints([0, 0, 2, 0], compiler.device), top_p).tolist() == [0, 2, 1, 1]
    assert compiler.kernels() == {"sample": 1}


def test_bad_operands_are_named():
    q = torch.ones(1, 2, 3, 8)
    with pytest.raises(OpfuseError, match="the number of query heads"):
        ops.attention(q, q[:, :, :2], q[:, :, :2])
    with pytest.raises(OpfuseError, match="'q_starts'"):
        ops.varlen_attention(q[0], q[0], q[0], torch.tensor([0, 2]), torch.tensor([0, 2]))
    with pytest.raises(OpfuseError, match="'causal'"):
        ops.attention(q, q, q, causal="upwards")
