"""Attention as people write it by hand is one kernel, or gets a remark that says why not."""

import math

import pytest

import opfuse
from opfuse.dialects import kernel
from opfuse.dialects.values import static_shape

torch = pytest.importorskip("torch")

B, H, S, T, D = 2, 4, 7, 11, 8


def spellings(q, k, v, sinks, padding, gates):
    """Returns functions that each compute some attentions, with how many."""
    scores, column = lambda: q @ k.mT / math.sqrt(D), sinks[:, None, None]
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    hidden = (distance < 0) | padding[:, None, None]

    def grouped_einsum():
        grouped = torch.einsum("bgrsd,bgtd->bgrst", q.unflatten(1, (2, 2)), k[:, :2])
        bias = (column * distance).unflatten(0, (2, 2))
        return torch.einsum("bgrst,bgtd->bsgrd", (grouped - bias.abs()).softmax(-1), v[:, :2])

    def keys_in_the_middle():
        by_head = torch.einsum("bhsd,bhtd->stbh", q, k).masked_fill((distance < 0)[..., None, None], -math.inf)
        return torch.einsum("stbh,bhtd->sbhd", (by_head + sinks * distance[..., None, None]).softmax(1), v)

    def heads_in_the_batch():
        flat = torch.baddbmm(distance.float(), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.1, alpha=0.3)
        masked = flat.unflatten(0, (B, H)).masked_fill(padding[:, None, None], -1e9)
        return masked.flatten(0, 1).softmax(-1).bmm(v.flatten(0, 1))

    def sink_first():
        return torch.cat([column.expand(B, H, q.shape[2], 1), scores()], -1).softmax(-1)[..., 1:] @ v

    def sink_in_the_denominator():
        peak = torch.maximum(column, (x := scores()).amax(-1, keepdim=True))
        return (weights := (x - peak).exp()) / (weights.sum(-1, keepdim=True) + (column - peak).exp()) @ v

    def sink_by_logsumexp():
        share = ((x := scores()).logsumexp(-1, keepdim=True) - column).sigmoid()
        return x.softmax(-1) @ v * share

    def divided_last():
        weights = ((x := scores()) - x.amax(-1, keepdim=True)).exp()
        return weights @ v / weights.sum(-1, keepdim=True)

    def zeroed_and_gated():
        weights = scores().masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1)
        return (weights.masked_fill(hidden, 0) * gates) @ v

    def mask_by_assignment():
        visible = torch.ones(S, T - 2, dtype=torch.bool, device=q.device).tril()
        visible[:, :3], visible[4] = True, True
        bias = torch.full((S, T), -math.inf, device=q.device).masked_fill(torch.nn.functional.pad(visible, (1, 1)), 0)
        return (scores() + bias).softmax(-1) @ v

    def two_values():
        weights = scores().masked_fill(distance < 0, -math.inf).softmax(-1)
        return weights @ v - weights @ k

    return {
        each.__name__: each
        for each in (
            grouped_einsum,
            keys_in_the_middle,
            heads_in_the_batch,
            sink_first,
            sink_in_the_denominator,
            sink_by_logsumexp,
            divided_last,
            zeroed_and_gated,
            mask_by_assignment,
            two_values,
        )
    }


def operands(device):
    q, k, v = (torch.randn(B, H, tokens, D, device=device) for tokens in (S, T, T))
    padding = torch.arange(T, device=device) < torch.tensor([[0], [3]], device=device)
    return q, k, v, torch.randn(H, device=device), padding, torch.rand(H, 1, 1, device=device)


def check(compiler, model, given, attentions):
    torch.testing.assert_close(compiler(model)(*given), model(*given), atol=2e-5, rtol=2e-5)
    ops = [op for op in compiler.calls[-1].module.walk() if isinstance(op, kernel.KernelOp)]
    assert compiler.kernels()["attention"] == attentions and not {"gemm", "reduce"} & set(compiler.kernels())
    return [shape for op in ops for shape in map(static_shape, op.results)]


@pytest.mark.parametrize("name", spellings(*operands("cpu")))
def test_a_spelling(compiler, name):
    shapes = check(compiler, lambda *x: spellings(*x)[name](), operands(compiler.device), 1 + (name == "two_values"))
    assert not [shape for shape in shapes if S in shape and T in shape]


def test_a_table_by_distance_for_any_lengths(compiler):
    def model(q, k, v, table):
        distance = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
        bias = table[(distance.abs() + 0.5).sqrt().long()].permute(2, 0, 1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)

    q, k, v, *_ = operands(compiler.device)
    for x in (q, k, v):
        torch._dynamo.mark_dynamic(x, 2)
    shapes = check(compiler, model, (q, k, v, torch.randn(5, H, device=compiler.device)), 1)
    assert all(shape.count(None) == 1 for shape in shapes)
    opfuse.parse(str(compiler.calls[-1].module))


def test_each_program_computes_its_own_mask(compiler):
    def model(q, k, v):
        is_earlier = torch.arange(T, device=q.device) <= torch.arange(S, device=q.device)[:, None]
        mask = torch.where(is_earlier, torch.tensor(0.0, device=q.device), torch.finfo(q.dtype).min)
        q = ((q @ k.mT + mask).softmax(-1) @ v).abs().add(1).lgamma()
        return (q @ k.mT + mask).softmax(-1) @ v

    given = operands(compiler.device)[:3]
    with pytest.warns(UserWarning, match="lgamma"):
        torch.testing.assert_close(compiler(model, strict=False)(*given), model(*given), atol=2e-5, rtol=2e-5)
    ops = [op for program in compiler.calls for op in program.module.walk() if isinstance(op, kernel.AttentionOp)]
    assert [(op.option("causal"), op.fused_regions()) for op in ops] == [("top_left", [])] * 2


@pytest.mark.parametrize(
    "weigh, reason",
    [
        (lambda scores: scores.softmax(-1).square(), "the weights pass through 'opf.pow' after the softmax"),
        (lambda scores: scores.softmax(-1).tril(), "'opf.select' after the softmax, with an operand for each key"),
        (lambda scores: scores.flip(-1).softmax(-1), "the scores are sliced, joined or repeated before the softmax"),
        (lambda scores: (scores + scores.mT).softmax(-1), "mixes queries, keys and heads"),
        (
            lambda scores: (scores / scores.sum(-1, keepdim=True)).softmax(-1),
            "the scores or the weights have other uses",
        ),
    ],
)
def test_a_remark_says_why_not(compiler, weigh, reason):
    remarks, x = [], torch.rand(B, T, D, device=compiler.device)
    torch.testing.assert_close(compiler(lambda x: weigh(x @ x.mT) @ x, remarks=remarks.append)(x), weigh(x @ x.mT) @ x)
    (remark,) = (each for each in remarks if "was not fused with the softmax" in each)
    assert reason in remark and __file__ in remark and "attention" not in compiler.kernels()
