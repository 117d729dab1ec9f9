"""`attn_implementation="opfuse"` reaches the dense, packed and paged kernels, and gives eager attention's results."""

import pytest

from opfuse import OpfuseError
from opfuse.dialects import kernel
from tests.frontends.decoders import downloaded, prompts, tiny, torch, transformers

hf = pytest.importorskip("opfuse.hf")


def attentions(program):
    """The layout and window of each."""
    found = (op for op in program.module.walk() if isinstance(op, kernel.AttentionOp))
    return [(op.key_layout(), op.option("window")) for op in found]


def layouts(compiler):
    """Of all the attentions that have run since the last look."""
    found = {layout for program in compiler.programs for layout, _ in attentions(program)}
    compiler.calls.clear()
    return found


def assert_close(result, expected):
    assert (result - expected).norm() / expected.norm() < 2e-5


def packed(lengths, device):
    positions = torch.cat([torch.arange(each) for each in lengths])[None].to(device)
    return {"input_ids": prompts([sum(lengths)], device)["input_ids"], "position_ids": positions, "use_cache": False}


def one_by_one(model, batch, lengths):
    return torch.cat([model(each).logits for each in batch["input_ids"].split(lengths, 1)], 1)


def test_a_packed_batch_runs_on_the_packed_kernel(compiler):
    model, eager = (tiny("gemma2", compiler.device, each) for each in ("opfuse", "eager"))
    batch = packed(lengths := [9, 1, 4], compiler.device)
    expected, starts = one_by_one(eager, batch, lengths), torch.tensor([0, 9, 10, 14], device=compiler.device)
    assert_close(model(**batch).logits, expected)
    assert_close(model(**batch | {"use_cache": True}, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits, expected)
    two_rows = {name: batch[name].expand(2, -1) for name in ("input_ids", "position_ids")}
    assert_close(model(**batch | two_rows).logits[1:], expected)
    assert layouts(compiler) == {"packed"}
    assert_close(compiler(model.forward)(**batch).logits, expected)
    assert len(compiler.calls) == 1 and attentions(compiler.calls[0]) == [("packed", 6), ("packed", None)]


@pytest.mark.parametrize("cache", ["dynamic", "static", "paged"])
def test_padding_is_kept_with_every_cache(compiler, cache):
    model, eager = (tiny("gemma2", compiler.device, each) for each in ("opfuse", "eager"))
    request = prompts([3, 9], compiler.device) | {"max_new_tokens": 3, "disable_compile": True}
    request |= {"output_logits": True, "return_dict_in_generate": True}
    given = {"past_key_values": hf.PagedCache(model.config, 12, 4)} if cache == "paged" else {}
    result = model.generate(**request, **given or {"cache_implementation": cache})
    assert_close(torch.stack(result.logits), torch.stack(eager.generate(**request).logits))
    assert layouts(compiler) == {"paged" if given else "dense"}


def test_one_compiled_graph_serves_every_step_on_a_paged_cache(compiler):
    model, tokens = tiny("gemma2", compiler.device, "opfuse"), prompts([12, 12], compiler.device)["input_ids"]
    expected = tiny("gemma2", compiler.device)(tokens).logits
    cache, forward = hf.PagedCache(model.config, 12, page_size=4), compiler(model.forward)
    logits = [model(tokens[:, :8], past_key_values=cache).logits]
    compiler.calls.clear()
    logits += [forward(tokens[:, n : n + 1], past_key_values=cache).logits for n in range(8, 12)]
    assert_close(torch.cat(logits, 1), expected)
    assert (len(compiler.calls), len(compiler.programs)) == (4, 1)
    assert attentions(compiler.calls[0]) == [("paged", 6), ("paged", None)]
    with pytest.raises(OpfuseError, match="is full: it holds 12"):
        model(tokens[:, :1], past_key_values=cache)
    cache.crop(-2)
    assert_close(model(tokens[:, 10:], past_key_values=cache).logits, expected[:, 10:])
    cache.reset()
    assert_close(model(tokens[:, :3], past_key_values=cache).logits, expected[:, :3])


def test_beams_reorder_a_paged_cache():
    model, request = tiny("llama", attention="opfuse"), prompts([4]) | {"max_new_tokens": 5, "num_beams": 3}
    result = model.generate(**request, past_key_values=hf.PagedCache(model.config, 9, 2))
    assert torch.equal(result, tiny("llama").generate(**request))


def test_a_paged_cache_never_stores_nothing_in_silence():
    tokens = prompts([4])["input_ids"]
    for attention, mask in [("sdpa", None), ("opfuse", torch.zeros(1, 1, 4, 4))]:
        model = tiny("llama", attention=attention)
        with pytest.raises(OpfuseError, match='needs attn_implementation="opfuse"'):
            model(tokens, attention_mask=mask, past_key_values=hf.PagedCache(model.config, 8))


def test_an_encoder_keeps_its_padding(compiler):
    config = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**config)).to(compiler.device).eval()
    expected = model(**(batch := prompts([3, 7], compiler.device)))[0]
    model.set_attn_implementation("opfuse")
    assert_close(model(**batch)[0], expected)
    assert layouts(compiler) == {"dense"}


def test_real_weights(compiler):
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    texts = tokenizer(["Paris is the capital of", "One, two,"], padding=True, return_tensors="pt").to(compiler.device)
    lengths, is_token = texts.attention_mask.sum(1).tolist(), texts.attention_mask.bool()
    batch = packed(lengths, compiler.device) | {"input_ids": texts.input_ids[is_token][None]}
    expected = one_by_one(model.to(compiler.device), batch, lengths), model.generate(**texts, max_new_tokens=2)
    model.set_attn_implementation("opfuse")
    assert_close(model(**batch).logits, expected[0])
    assert layouts(compiler) == {"packed"}
    cache = hf.PagedCache(model.config, 16)
    assert torch.equal(model.generate(**texts, max_new_tokens=2, past_key_values=cache), expected[1])
    assert layouts(compiler) == {"paged"}
