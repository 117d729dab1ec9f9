"""Mixtures of experts under torch.compile: torch's grouped products, and transformers' blocks and models."""

import os

import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.text.module import functions

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import opfuse.hf  # noqa: E402
from tests.frontends.decoders import prompts  # noqa: E402
from tests.frontends.experts import FAMILIES, block_of, model_of  # noqa: E402

ALL = [(family, implementation) for family in FAMILIES for implementation in ("grouped_mm", "batched_mm")]
SAMPLE = [
    ("mixtral", "grouped_mm"),
    ("qwen3_moe", "batched_mm"),
    ("gpt_oss", "grouped_mm"),
    ("deepseek_v3", "grouped_mm"),
]
CASES = ALL if os.environ.get("OPFUSE_TEST_EXAMPLES") else SAMPLE


def first(returned):
    return returned[0] if isinstance(returned, tuple) else returned


def launches_of(block, x):
    module, _ = opfuse.from_torch(block, [x])
    opfuse.Pipeline("to-cuda").run(module)
    (function,) = functions(module)
    return [launch.variant.name for launch in Planner(function, CUDA_KERNELS).main_plan(DeviceInfo("sm_90a")).launches]


@pytest.mark.parametrize("family, implementation", CASES)
def test_a_model_compiles_whole(compiler, family, implementation):
    model = model_of(family, implementation).to(compiler.device)
    tokens = torch.randint(3, 99, (2, 7), device=compiler.device)
    found = compiler(model)(tokens, use_cache=False).logits
    torch.testing.assert_close(found, model(tokens, use_cache=False).logits, atol=1e-4, rtol=1e-4)
    assert len(compiler.programs) == 1 and compiler.kernels()["counting_sort"] == 1


@pytest.mark.parametrize("family, implementation", ALL if CASES is ALL else SAMPLE[1:2])
def test_opfuses_loop_generates_eagers_tokens(compiler, family, implementation):
    model = model_of(family, implementation).to(compiler.device)
    request = prompts([5], compiler.device) | {"max_new_tokens": 4}
    assert torch.equal(model.generate(**request, custom_generate=opfuse.hf.generate), model.generate(**request))


@pytest.mark.parametrize("family, implementation", CASES)
def test_the_launches_after_the_router(family, implementation):
    """A shared expert has products of its own, which are not counted."""
    block = block_of(model_of(family, implementation, torch.bfloat16))
    for tokens, routing in ((1, ["route"]), (3, ["route_and_sort"]), (200, ["route", "counting_sort"])):
        names = launches_of(block, torch.zeros(1, tokens, 64, dtype=torch.bfloat16))
        own = names[names.index(routing[0]) :]
        own = [name.partition("_")[0] for name in own[len(routing) :]]
        assert names[names.index(routing[0]) :][: len(routing)] == routing
        assert own[:3] == ["gemm", "gemm", "reduce"] and set(own[3:]) <= {"gemm"}, names


def test_a_block_with_a_dynamic_number_of_tokens(compiler):
    block = block_of(model_of("gpt_oss")).to(compiler.device)
    compiled = compiler(block, dynamic=True)
    for tokens in (5, 70):
        x = torch.randn(2, tokens, 64, device=compiler.device)
        torch.testing.assert_close(first(compiled(x)), first(block(x)), atol=1e-4, rtol=1e-4)
    assert len(compiler.programs) == 1 and compiler.kernels()["gemm"] == 3


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def test_the_forms_of_grouped_mm(compiler):
    def forms(rows, stack, columns, offs):
        product = torch._grouped_mm
        return product(rows, stack.mT, offs), product(stack, columns.T, offs), product(stack, stack.mT)

    shapes = (48, 32), (3, 16, 32), (48, 32)
    given = [each.to(compiler.device) for each in (*(torch.randn(x).bfloat16() for x in shapes), ends(16, 16, 48))]
    torch.testing.assert_close(compiler(forms)(*given), forms(*given))


def test_scaled_grouped_mm():
    """Eager torch has no kernel for it on the CPU, so the reference is spelled out."""
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((48, 32), (3, 16, 32)))
    a_scale, b_scale, offs = torch.rand(48), torch.rand(3, 16), ends(7, 7, 40)
    a_scale[40:] = torch.nan

    def product(a, b, a_scale, b_scale, offs):
        return torch._scaled_grouped_mm(a, b.mT, a_scale, b_scale, offs, out_dtype=torch.bfloat16)

    given = a, b, a_scale, b_scale, offs
    found = opfuse.compile(opfuse.from_torch(product, given)[0], target="cpu")(*given)
    x, w = a.float() * a_scale[:, None], b.float() * b_scale[..., None]
    expected = torch.cat([x[:7] @ w[0].T, x[7:40] @ w[2].T, torch.zeros(8, 16)])
    torch.testing.assert_close(found.float(), expected, atol=2e-2, rtol=2e-2)


def test_a_combine_by_index_add_is_a_sum_in_order(compiler):
    def block(x, logits, stack):
        weights, ids = logits.topk(2)
        order = ids.flatten().argsort(stable=True)
        counts = ids.float().histc(4, 0, 3)
        rows = torch._grouped_mm(x[order // 2], stack.mT, counts.cumsum(0).int()) * weights.flatten()[order, None]
        return x.index_add(0, order // 2, rows)

    given = [torch.randn(shape, device=compiler.device).bfloat16() for shape in ((9, 32), (9, 4), (4, 32, 32))]
    torch.testing.assert_close(compiler(block)(*given), block(*given), atol=0.2, rtol=3e-2)
    assert compiler.kernels() == {"sort": 1, "counting_sort": 1, "gemm": 1, "reduce": 1}


def test_deepseeks_router_weighs_by_the_scores_without_their_bias(compiler):
    """Groups that lose are masked with -inf, so negative scores of the winning group still beat them."""

    def route(scores, bias, x, stack):
        biased = (scores + bias).view(-1, 2, 2)
        kept = biased.topk(2).values.sum(-1).topk(1).indices
        is_kept = torch.zeros_like(biased[..., 0]).scatter(1, kept, 1).bool()
        ids = biased.masked_fill(~is_kept[..., None], -torch.inf).flatten(1).topk(2).indices
        ends = ids.flatten().sort().values.float().histc(4, 0, 3).cumsum(0).int()
        return ids, scores.gather(1, ids), torch._grouped_mm(x, stack.mT, ends)

    scores, bias = torch.tensor([[1e-8, 0.5, 0.5, 0.5]]), torch.tensor([-1.0, -2.5, -3.5, -4.5])
    given = scores, bias, torch.ones(2, 16).bfloat16(), torch.ones(4, 16, 16).bfloat16()
    ids, weights, _ = compiler(route)(*(each.to(compiler.device) for each in given))
    assert ids.tolist() == [[0, 1]] and torch.equal(weights.cpu(), scores[:, :2])
