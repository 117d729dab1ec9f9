"""Builds any Hugging Face architecture at a tiny size, with random weights, and inputs for it."""

import inspect

import torch
import transformers

TOKENS, DECODER_TOKENS, IMAGE, FRAMES = 13, 11, 24, 26

# Each value, with the names under which configurations hold it.
_SIZES = {
    64: "hidden_size n_embd d_model dim embed_dim embedding_size emb_dim hidden_dim pooler_hidden_size "
    "word_embed_proj_dim output_hidden_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_local_experts num_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim patch_size",
    96: "intermediate_size n_inner d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    99: "vocab_size",
    6: "sliding_window window_size local_attention attention_chunk_size",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id n_group topk_group",
    IMAGE: "image_size",
}
_SPEECH = {"conv_dim": (8, 8), "conv_stride": (2, 1), "conv_kernel": (2, 1), "num_conv_pos_embeddings": 4}
_CHANGES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "beit": {"use_relative_position_bias": True},
    "swin": {"image_size": 48, "depths": [2], "num_heads": [4], "num_layers": 1, "window_size": 3},
    "swinv2": {"image_size": 48, "depths": [2], "num_heads": [4], "num_layers": 1, "window_size": 3},
    "whisper": {"max_source_positions": FRAMES // 2},
    "audio-spectrogram-transformer": {"max_length": FRAMES, "num_mel_bins": 20},
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm", "wav2vec2-conformer", "unispeech", "data2vec-audio"], _SPEECH),
}


def _is_scalar(config, key):
    """Whether the configuration has one number under the key, and not one for each stage."""
    return key in config and not isinstance(config[key], list | tuple)


def tiny_model(name, attention, **changes):
    """Raises ValueError if the architecture lacks that implementation of attention."""
    default = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if _is_scalar(default, key)}
    if kinds := default.get("layer_types"):
        sizes["layer_types"] = (sorted(set(kinds), reverse=True) * 2)[:2]
    config = transformers.AutoConfig.for_model(name, **sizes | _CHANGES.get(name, {}) | changes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():  # some start as zeros, or so small that any attention would pass
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def inputs_for(model):
    """Returns a batch of two. The first text is padded on the left, so that a causal query may see no key."""
    config, inputs = model.config, {}
    if model.main_input_name == "pixel_values":
        inputs["pixel_values"] = torch.randn(2, 3, config.image_size, config.image_size)
    elif config.model_type == "audio-spectrogram-transformer":
        inputs["input_values"] = torch.randn(2, FRAMES, config.num_mel_bins)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, FRAMES)
    elif config.model_type == "whisper":
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, FRAMES)
    else:
        inputs["input_ids"] = torch.randint(2, 99, (2, TOKENS))
        inputs["attention_mask"] = torch.ones(2, TOKENS, dtype=torch.long)
        inputs["attention_mask"][0, :2] = inputs["attention_mask"][1, -3:] = 0
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = torch.randint(2, 99, (2, DECODER_TOKENS))
    return {
        key: each.to(model.device, model.dtype if each.is_floating_point() else None) for key, each in inputs.items()
    }
