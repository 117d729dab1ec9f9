"""A decoder layer of transformers' own classes is seven kernels, with no cache or a static one."""

import os

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
CONFIGS = {"llama": {}, "qwen3": {"head_dim": 16}, "phi3": {}, "gemma3_text": {"head_dim": 16, "sliding_window": 32}}


def kernels_between_attentions(compiler, name, cached, **options):
    """The kinds of kernels from one layer's attention to the next's, after checking the logits against eager's."""
    config = transformers.AutoConfig.for_model(name, **SIZES, **CONFIGS[name] | options, num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_config(config).to(compiler.device).eval()
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter.normal_()
    tokens = torch.randint(2, 99, (2, 7), device=compiler.device)
    expected, compiled = model(tokens).logits, compiler(model)
    if cached:
        cache = transformers.StaticCache(config, max_cache_len=16)
        model(tokens[:, :-1], past_key_values=cache)
        logits, expected = compiled(tokens[:, -1:], past_key_values=cache).logits, expected[:, -1:]
    else:
        logits = compiled(tokens, use_cache=False).logits
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    names = (op.name.split(".") for op in compiler.calls[-1].module.ops.first.body.ops)
    kinds = [kind for dialect, kind in names if dialect == "kernel"]
    first = kinds.index("attention")
    # Nothing of a layer hides outside that range: at most the caches' lengths advance at the end, all in one kernel.
    assert kinds[first + 7 :][7:] in ([], ["map"])
    return kinds[first : kinds.index("attention", first + 1)]


LAYER = ["attention", "gemm", "reduce", "gemm", "gemm", "reduce", "gemm"]


CASES = [(name, cached) for name in CONFIGS for cached in (False, True)]
SAMPLE = [("llama", True), ("qwen3", False), ("phi3", False), ("gemma3_text", True)]


@pytest.mark.parametrize("name, cached", CASES if os.environ.get("OPFUSE_TEST_EXAMPLES") else SAMPLE)
def test_a_layer_is_seven_kernels(compiler, name, cached):
    assert kernels_between_attentions(compiler, name, cached) == LAYER


@pytest.mark.skipif(not os.environ.get("OPFUSE_TEST_EXAMPLES"), reason="is part of the longer search")
def test_with_rope_on_part_of_a_head(compiler):
    assert kernels_between_attentions(compiler, "phi3", True, partial_rotary_factor=0.75) == LAYER
