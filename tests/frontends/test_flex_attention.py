"""`flex_attention` and `varlen_attn` are one kernel each, and give what torch defines."""

import math
from itertools import pairwise

import pytest

import opfuse
from opfuse.dialects import kernel

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
varlen = pytest.importorskip("torch.nn.attention.varlen")

B, H, G, S, T, D = 2, 4, 2, 21, 37, 16


def attention_of(compiler):
    (op,) = (op for op in compiler.calls[-1].module.walk() if isinstance(op, kernel.AttentionOp))
    return op


def has_no_score_matrix(module):
    shapes = (
        result.type.get_shape() for op in module.walk() if isinstance(op, kernel.KernelOp) for result in op.results
    )
    return not any(S in shape and T in shape for shape in shapes)


def qkv(device, dtype=torch.float32, keys=T):
    return [
        torch.randn(B, tokens, heads, D, device=device, dtype=dtype).transpose(1, 2)
        for tokens, heads in ((S, H), (keys, G), (keys, G))
    ]


def variants(device):
    """Returns each variant's score_mod and mask_mod, and the attributes that its kernel should have."""
    slopes, table = torch.rand(H, device=device), torch.randn(H, S + T, device=device)
    documents = torch.arange(T, device=device) // torch.tensor([[5], [9]], device=device)
    prefix = torch.tensor([3, 30], device=device)
    return {
        "plain": (None, None, {}),
        "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q), lambda b, h, q, k: q >= k, {"causal": "top_left"}),
        "window": (None, lambda b, h, q, k: (q >= k) & (q - k < 6), {"causal": "top_left", "window": 6}),
        "cap": (lambda s, b, h, q, k: (s / 2).tanh() * 2, lambda b, h, q, k: k <= q + T - S, {"softcap": 2.0}),
        "documents": (None, lambda b, h, q, k: (documents[b, q] == documents[b, k]) & (q >= k), {}),
        "prefix": (lambda s, b, h, q, k: s + table[h, q - k + T], lambda b, h, q, k: (k < prefix[b]) | (q >= k), {}),
        "empty rows": (lambda s, b, h, q, k: torch.where(s > 0, s, s / (h + 2)), lambda b, h, q, k: k % 3 + 4 < q, {}),
    }


def unfused(q, k, v, score_mod, mask_mod):
    """Returns the attention and its logsumexp, in f64."""
    k, v = (x.double().repeat_interleave(H // G, 1) for x in (k, v))
    scores = q.double() @ k.mT / math.sqrt(D)
    point = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    scores = scores if score_mod is None else score_mod(scores, *point)
    scores = scores if mask_mod is None else scores.masked_fill(~mask_mod(*point), -math.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("name", variants("cpu"))
def test_a_variant_is_one_kernel(compiler, name):
    score_mod, mask_mod, options = variants(compiler.device)[name]
    dtype = torch.bfloat16 if name in ("alibi", "documents") else torch.float32
    blocks = mask_mod and flex.create_block_mask(mask_mod, B, H, S, T, compiler.device)
    given = qkv(compiler.device, dtype)
    result = compiler(lambda *x: flex.flex_attention(*x, score_mod, blocks, enable_gqa=True))(*given)
    expected, _ = unfused(*given, score_mod, mask_mod)
    tolerance = 2e-2 if dtype is torch.bfloat16 else 1e-5
    torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)
    op = attention_of(compiler)
    assert options.items() <= op.options().items() and op.k.type == op.v.type
    assert (
        op.k.type.get_shape() == (B, T, G, D) and str(op.k.type.element_type) == {4: "f32", 2: "bf16"}[dtype.itemsize]
    )
    assert has_no_score_matrix(compiler.calls[-1].module) and "gemm" not in compiler.kernels()


def test_the_logsumexp_with_dynamic_sizes(compiler):
    def score_mod(s, b, h, q, k):
        return torch.where(k <= q + 2, s - 0.1 * (q - k), -math.inf)

    def model(*given):
        out, aux = flex.flex_attention(*given, score_mod, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        return out, aux.lse

    compiled = compiler(model, dynamic=True)
    for keys in (T, 19):
        given = qkv(compiler.device, keys=keys)
        torch.testing.assert_close(compiled(*given), [x.float() for x in unfused(*given, score_mod, None)])
    assert len(compiler.programs) == 1 and not {"gemm", "reduce"} & set(compiler.kernels())


def test_block_tables_with_no_mask_mod_are_the_mask(compiler):
    counts, indices = (torch.tensor([[x]], device=compiler.device).int() for x in ([1, 2], [[2, 0, 1], [1, 0, 2]]))
    blocks = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, seq_lengths=(S, T))
    given = qkv(compiler.device)
    result = compiler(lambda *x: flex.flex_attention(*x, block_mask=blocks, enable_gqa=True))(*given)
    expected, _ = unfused(*given, None, lambda b, h, q, k: (q < 16) == (k >= 32))
    torch.testing.assert_close(result, expected.float())
    assert "gemm" not in compiler.kernels()


def test_from_torch():
    def model(q, k, v):
        blocks = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, S, T, "cpu")
        return flex.flex_attention(q, k, v, lambda s, b, h, q, k: s * 2, blocks, enable_gqa=True)

    module, _ = opfuse.from_torch(model, qkv("cpu"))
    opfuse.Pipeline().run(module)
    (op,) = (op for op in module.walk() if isinstance(op, kernel.KernelOp) and op.name != "kernel.map")
    assert op.options() == {"scale": 0.5, "layout": "dense", "causal": "top_left"}


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 1)], ids=str)
@pytest.mark.parametrize("form", ["packed", "paged", "cut short"])
def test_varlen_attn(compiler, form, window):
    if form != "packed" and "block_table" not in str(torch.ops.torch_attn._varlen_attn.default._schema):
        pytest.skip("needs a torch whose varlen_attn takes seqused_k and block_table")
    q_starts, k_starts, used = [0, 3, 3, 9], [0, 8, 16, 24], [8, 8, 8] if form == "packed" else [5, 2, 7]
    q, k, v = (torch.randn(tokens, H, D, device=compiler.device) for tokens in (9, 24, 24))
    table = [[4, 1], [0, 5], [3, 2]] if form == "paged" else [[0, 1], [2, 3], [4, 5]]
    tensors = [torch.tensor(each, device=compiler.device).int() for each in (q_starts, k_starts, used, table)]

    def model(q, k, v, q_starts, k_starts, used, table):
        more = {"packed": {}, "cut short": {"seqused_k": used}, "paged": {"seqused_k": used, "block_table": table}}[
            form
        ]
        k, v = (x.unflatten(0, (6, 4)) if form == "paged" else x for x in (k, v))
        aux = varlen.AuxRequest(lse=True)
        return varlen.varlen_attn(q, k, v, q_starts, k_starts, 6, 8, window_size=window, return_aux=aux, **more)

    out, lse = compiler(model)(q, k, v, *tensors)
    assert attention_of(compiler).option("layout") == ("paged" if form == "paged" else "packed")
    assert compiler.kernels()["attention"] == 1 and "gemm" not in compiler.kernels()
    for (first, last), length, pages in zip(pairwise(q_starts), used, table, strict=True):
        keys, values = (x.unflatten(0, (6, 4))[pages].flatten(0, 1)[:length] for x in (k, v))
        distance = torch.arange(length) - torch.arange(length - (last - first), length)[:, None]
        before, after = (math.inf if each < 0 else each for each in window)
        scores = torch.einsum("qhd,khd->hqk", q[first:last], keys) / math.sqrt(D)
        scores = scores.masked_fill(((distance < -before) | (distance > after)).to(q.device), -math.inf)
        torch.testing.assert_close(out[first:last], torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        torch.testing.assert_close(lse[:, first:last], scores.logsumexp(-1))
