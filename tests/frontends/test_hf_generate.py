"""`opfuse.hf.generate` gives the tokens of transformers' own loop, or says by name what it lacks."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from unittest.mock import Mock

import pytest

from opfuse import OpfuseError
from tests.frontends.decoders import prompts, tiny, torch, transformers
from tests.targets import use_webgpu

hf = pytest.importorskip("opfuse.hf")
experts = pytest.importorskip("tests.frontends.experts")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
FAMILIES = ["qwen3", "gemma2", "phi3", "gpt2", "gpt_neox"]
if IS_LONG := bool(os.environ.get("OPFUSE_TEST_EXAMPLES")):
    FAMILIES += ["qwen2", "gemma", "gemma3_text", "phi", "mistral", "opt", "olmo2", "olmo3", "cohere", "cohere2"]
    FAMILIES += ["granite", "stablelm", "starcoder2", "gpt_bigcode", "glm4", "smollm3", "nemotron", "exaone4"]


@cache
def llama(device):
    return tiny("llama", device)


@pytest.fixture(params=DEVICES)
def model(request):
    return llama(request.param)


def ours(model, lengths=(5,), **settings):
    given = prompts(lengths, model.device) | {"max_new_tokens": 6} | settings
    return model.generate(**given, custom_generate=hf.generate)


def assert_as_eager(model, lengths=(5,), options=None, **settings):
    expected = model.generate(**prompts(lengths, model.device) | {"max_new_tokens": 6} | settings)
    assert torch.equal(ours(model, lengths, options=options, **settings), expected)
    return expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_families(name, device):
    model = tiny(name, device)
    assert_as_eager(model, [3, 11], max_new_tokens=5)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", list(experts.FAMILIES)[: None if IS_LONG else 4])
def test_mixtures_of_experts(name, device):
    model = experts.model_of(name).to(device)
    for layer in model.model.layers:
        for weight in layer.self_attn.parameters():
            weight.data.normal_(std=0.15)
    assert_as_eager(model, [3, 11], max_new_tokens=4)


def test_webgpu(monkeypatch):
    use_webgpu(monkeypatch)
    model = tiny("llama", num_hidden_layers=1)
    for _ in range(2):
        assert_as_eager(model, [2, 4], {"target": "webgpu"}, repetition_penalty=1.3)
        model.lm_head.weight.data.neg_()


def test_new_sizes_need_no_new_trace(model, monkeypatch):
    ours(model)
    monkeypatch.setattr("opfuse.hf.reuse.trace", None)
    for lengths in ([1], [70, 1, 64], [5]):
        assert_as_eager(model, lengths)
    assert_as_eager(model, max_new_tokens=1)


def test_the_cache_grows_and_long_prompts_go_in_chunks(model, monkeypatch):
    monkeypatch.setattr("opfuse.hf.decoder._FIRST_STEPS", 2)
    monkeypatch.setattr("opfuse.hf.decoder._LEAST_PAGES", 1)
    model = copy.deepcopy(model)
    expected = model.generate(**prompts([60, 3, 58], model.device), max_new_tokens=12, repetition_penalty=1.2)
    for _ in range(2):
        result = ours(model, [60, 3, 58], max_new_tokens=12, repetition_penalty=1.2, prefill_chunk_size=50)
        assert torch.equal(result, expected)


def test_ends_bans_and_limits(model):
    new = assert_as_eager(model, [4, 7], max_new_tokens=10)[:, 7:].tolist()
    ends = {"eos_token_id": [new[0][1], new[1][4]], "max_new_tokens": 10}
    assert assert_as_eager(model, [4, 7], **ends).shape[1] < 17
    assert_as_eager(model, [4, 7], **ends, min_new_tokens=3)
    assert_as_eager(model, [4, 7], suppress_tokens=[new[0][2]], begin_suppress_tokens=[new[1][0]])
    assert_as_eager(model, [4, 7], max_length=9, max_new_tokens=None)
    assert_as_eager(model, [4, 7], stopping_criteria=[lambda ids, _, **__: ids[:, -1] == ids[:, -1].min()])


def test_the_streamer_gets_each_token_and_the_end(model):
    streamer = Mock()
    result = ours(model, streamer=streamer, return_dict_in_generate=True).sequences[0].tolist()
    assert [call.args[0].tolist() for call in streamer.put.mock_calls] == [[result[:5]], *([n] for n in result[5:])]
    streamer.end.assert_called_once()


def test_sampling_is_seeded(model):
    def sampled(**settings):
        return ours(model, [3, 5], do_sample=True, **settings).tolist()

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    first, second, third = ((torch.manual_seed(seed), sampled())[1] for seed in (1, 1, 2))
    assert first == second != third
    assert sampled(top_k=1) == sampled(top_p=1e-6) == ours(model, [3, 5]).tolist()


def test_sampling_has_transformers_distribution(model):
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 8, "top_p": 0.8, "repetition_penalty": 1.5}
    settings |= {"max_new_tokens": 1}
    scores = model.generate(**prompts([1], model.device), **settings, output_scores=True, return_dict_in_generate=True)
    expected = scores.scores[0][0].softmax(0)
    shares = ours(model, [1], **settings, num_return_sequences=400, seed=0)[:, -1].bincount(minlength=99) / 400
    assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().max() < 0.07


@pytest.mark.parametrize("device", DEVICES)
def test_a_changed_model_shows(device):
    model = tiny("gemma", device, num_hidden_layers=1, tie_word_embeddings=False)
    layer, seen = model.model.layers[0], []
    for change in (
        lambda: None,
        lambda: layer.input_layernorm.weight.data.normal_(),
        lambda: setattr(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight.data),
        lambda: layer.register_forward_hook(lambda _, __, hidden: hidden.flip(-1)),
    ):
        change()
        seen.append(tuple(assert_as_eager(model, max_new_tokens=3)[0].tolist()))
    assert len(set(seen)) == len(seen)
    for _ in range(2):
        assert_as_eager(model, options={"freeze": True})
        with torch.no_grad():
            layer.input_layernorm.weight.neg_()
    assert pickle.dumps(model._opfuse_compiled)
    hf.release(model)
    assert not hasattr(model, "_opfuse_compiled")


@pytest.mark.parametrize(
    "name, value",
    {
        "num_beams": 2,
        "min_p": 0.1,
        "typical_p": 0.5,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[3]],
        "forced_eos_token_id": 3,
        "output_scores": True,
        "prompt_lookup_num_tokens": 2,
        "prefix_allowed_tokens_fn": lambda *_: [3],
        "logits_processor": [lambda _, scores: scores],
        "position_ids": torch.arange(2, 7)[None],
        "past_key_values": transformers.DynamicCache(),
        "assistant_model": llama("cpu"),
        "inputs_embeds": torch.zeros(1, 5, 64),
    }.items(),
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_it_lacks_is_named(name, value):
    with pytest.raises(OpfuseError, match=f"does not support .*{name}"):
        ours(llama("cpu"), do_sample=True, **{name: value})


@pytest.mark.parametrize("device", DEVICES)
def test_inference_mode_and_other_threads(device):
    with torch.inference_mode():
        model = tiny("llama", device, num_hidden_layers=1)
        expected = assert_as_eager(model)
    with ThreadPoolExecutor() as threads:
        assert all(torch.equal(each, expected) for each in threads.map(ours, [model] * 3))


def test_bad_input():
    for settings, message in [
        ({"input_ids": torch.full((1, 5), 99)}, "from 0 to 98, got 99"),
        ({"attention_mask": torch.zeros(1, 5)}, "prompt 0 has no tokens"),
        ({"options": {"targt": "cpu"}}, "did you mean 'target'"),
        ({"options": {"target": "cuda"}}, "cannot run a model that is on cpu"),
    ]:
        with pytest.raises(OpfuseError, match=message):
            ours(llama("cpu"), **settings)


@pytest.mark.parametrize(
    "name, reason",
    [("bloom", "does not go through transformers' AttentionInterface"), ("mamba", "layers|no attention")],
)
def test_a_model_that_it_cannot_run_is_told_why(name, reason):
    with pytest.raises(OpfuseError, match=f"cannot run .*ForCausalLM: .*({reason})"):
        ours(tiny(name))


def test_a_window_that_only_transformers_cache_has_is_a_limit():
    model = tiny("moshi", num_hidden_layers=1)
    assert_as_eager(model, [2, 4], max_new_tokens=3)
    with pytest.raises(OpfuseError, match="past 6 tokens: transformers' cache drops keys"):
        ours(model, [2, 4], max_new_tokens=4)


def test_positions_that_count_the_padding_refuse_it():
    sizes = {"d_model": 64, "decoder_layers": 1, "decoder_ffn_dim": 64, "init_std": 0.15, "forced_eos_token_id": None}
    model = tiny("bart", **sizes)
    assert_as_eager(model, [4, 4], max_new_tokens=3)
    with pytest.raises(OpfuseError, match="padded prompts for BartForCausalLM"):
        ours(model, [2, 4])


def test_a_table_that_positions_reach_through_another_is_no_limit():
    assert_as_eager(tiny("bert", is_decoder=True, num_hidden_layers=1), [2, 4], max_new_tokens=3)  # its token types


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)),
        lambda x: x.roll(1, 1),
        lambda x: x @ (x.mT @ x),
        lambda x: x + x[:, :1],
        lambda x: torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)[0],
    ],
)
def test_tokens_that_mix_outside_the_attention_are_refused(mix):
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: mix(hidden))
    with pytest.raises(OpfuseError, match="mixes tokens outside its attention"):
        ours(model)


def test_state_outside_the_cache_is_refused():
    model = tiny("llama", num_hidden_layers=1)
    model.register_buffer("steps", torch.zeros(()))
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * model.steps.add_(1))
    with pytest.raises(OpfuseError, match="cannot run LlamaForCausalLM"):
        ours(model)


def test_a_models_own_part_of_the_loop_is_refused():
    model = tiny("llama", num_hidden_layers=1)
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = wraps(prepare)(lambda ids, **given: prepare(ids.flip(1), **given))
    with pytest.raises(OpfuseError, match="its prepare_inputs_for_generation changes input_ids"):
        ours(model)
    model._update_model_kwargs_for_generation = Mock()
    with pytest.raises(OpfuseError, match="its own _update_model_kwargs_for_generation"):
        ours(model)


def test_positions_past_the_models_table_are_an_error():
    model = tiny("gpt2", max_position_embeddings=8, num_hidden_layers=1)
    assert_as_eager(model, max_new_tokens=4)
    with pytest.raises(OpfuseError, match="past 8 tokens"):
        ours(model, max_new_tokens=5)


@pytest.mark.parametrize("device", DEVICES)
def test_longrope_changes_its_frequencies_where_the_model_does(device):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"original_max_position_embeddings": 8, "max_position_embeddings": 32}
    model = tiny("phi3", device, rope_parameters=rope, **lengths, num_hidden_layers=1, sliding_window=None)
    for length in (11, 6):
        tokens = prompts([length], device)["input_ids"]
        for _ in range(6):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
        assert torch.equal(ours(model, [length]), tokens)
