"""Small mixtures of experts from transformers."""

import torch
import transformers

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
SIZES |= {"vocab_size": 99, "intermediate_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 16, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 32, "kv_lora_rank": 32},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 32},
    "glm4_moe": DEEPSEEK,
    "granitemoe": {"num_local_experts": 8},
}


def model_of(family, implementation="grouped_mm", dtype=torch.float32):
    options = SIZES | {"num_experts_per_tok": 3, "moe_intermediate_size": 32} | FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, weight in model.named_parameters():
        if "expert" in name or "router" in name or ".gate." in name:
            weight.data.normal_(std=0.15)
    return model.to(dtype).eval()


def block_of(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
