"""Small Hugging Face decoders: tiny ones with random weights, and real ones from the hub."""

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

# A config takes those of these that it has. The weights are large enough for the tokens to depend on the whole context.
_SIZES = {
    **{"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8},
    **{"intermediate_size": 96, "ffn_dim": 96, "word_embed_proj_dim": 64, "sliding_window": 6},
    **{"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 1},
}


def tiny(name, device="cpu", attention="eager", **given):
    default = transformers.AutoConfig.for_model(name)
    settable = [
        key for key in _SIZES if hasattr(default, key) and not isinstance(vars(type(default)).get(key), property)
    ]
    config = transformers.AutoConfig.for_model(name, **{key: _SIZES[key] for key in settable} | given)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).eval()


def prompts(lengths, device="cpu"):
    """Random prompts, padded on the left."""
    tokens = torch.randint(2, 99, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    is_token = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": tokens.where(is_token, 1).to(device), "attention_mask": is_token.long().to(device)}


def downloaded(name):
    try:
        return pytest.importorskip("huggingface_hub").snapshot_download(
            name, allow_patterns=["*.json", "merges.txt", "model.safetensors"]
        )
    except Exception as error:  # the hub's client has many kinds
        pytest.skip(f"cannot download {name}: {type(error).__name__}")
