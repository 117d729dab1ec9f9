"""Reads what a call of `generate` asks for, and refuses by name what opfuse's loop lacks."""

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
import transformers as hf

from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

FOREVER = 2**31 - 1

_REFUSED_IF_SET = (
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "prompt_lookup_num_tokens"),
    *("assistant_early_exit", "use_mtp", "speculation_type", "compile_config", "cache_config"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
)
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")
_WARPERS = {hf.TemperatureLogitsWarper: "temperature", hf.TopKLogitsWarper: "top_k", hf.TopPLogitsWarper: "top_p"}
_SETTING_OF = {
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "TopHLogitsWarper": "top_h",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "WatermarkLogitsProcessor": "watermarking_config",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
}


@dataclass
class Choice:
    """How each token is chosen from the logits."""

    seed: int | None = None  # None for the likeliest token
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    penalty: float = 1.0
    penalised: list[Array] = field(default_factory=list)  # for each sequence, the prompt's tokens that count as seen
    bans: list[tuple[list[int], int]] = field(default_factory=list)  # tokens, and for how many steps they are banned

    def after(self, tokens: Array) -> "Choice":
        """Returns the choice for prompts that have grown by these `[B, steps]` tokens."""
        return replace(
            self,
            seed=None if self.seed is None else int(np.random.default_rng([self.seed, 1]).integers(2**62)),
            penalised=[np.append(seen, new) for seen, new in zip(self.penalised, tokens, strict=False)],
            bans=[(banned, steps - tokens.shape[1]) for banned, steps in self.bans],
        )


def refuse(setting: str, hint: str = "") -> NoReturn:
    raise OpfuseError(f"opfuse.hf.generate does not support {setting}{hint and f': {hint}'}")


def check_config(config: hf.GenerationConfig) -> None:
    for name in _REFUSED_IF_SET:
        if getattr(config, name, None):
            refuse(name)
    if (config.num_beams or 1) > 1:
        refuse("num_beams")
    if config.cache_implementation not in _PLAIN_CACHES:
        refuse(f"cache_implementation={config.cache_implementation!r}", "it has a paged cache of its own")


def _is_empty(given: object) -> bool:
    return isinstance(given, dict) and not given  # as a multimodal model's encoder outputs are, for text alone


def prompts_of(input_ids: Array, model_inputs: dict[str, Any]) -> list[Array]:
    """Returns each sequence's tokens without the padding, and refuses any other input to the model."""
    given = {name: each for name, each in model_inputs.items() if each is not None and not _is_empty(each)}
    is_token = np.ones(input_ids.shape, bool)
    if "attention_mask" in given:
        is_token = given.pop("attention_mask").bool().cpu().numpy()
    for name, each in given.items():
        if name in ("cache", "past_key_values", "cache_params"):
            if getattr(each, "_is_user_defined", False) or (name != "cache_params" and each.get_seq_length()):
                refuse("cache or past_key_values", "it has a paged cache of its own")
        elif name not in ("use_cache", "logits_to_keep", "position_ids"):
            refuse(name)
    if is_token.shape != input_ids.shape:
        raise OpfuseError(f"expected an attention_mask of input_ids' shape {input_ids.shape}, got {is_token.shape}")
    if not is_token.any(1).all():
        raise OpfuseError(f"prompt {is_token.any(1).argmin()} has no tokens")
    if "position_ids" in given and ((given["position_ids"].cpu().numpy() != is_token.cumsum(1) - 1) & is_token).any():
        refuse("position_ids", "it counts each prompt's tokens from 0")
    return [row[kept] for row, kept in zip(input_ids, is_token, strict=True)]


def _listed(tokens: Any) -> list[int]:
    return list(map(int, torch.as_tensor(tokens).flatten().tolist()))


def choice_of(processors: hf.LogitsProcessorList, input_ids: Array, seed: int | None) -> Choice:
    """Returns the choice that transformers would make with these processors, which it built from the settings."""
    choice, (batch, width), warpers = Choice(seed), input_ids.shape, list(_WARPERS)
    for each in processors:
        kind, is_early = type(each), len(warpers) == len(_WARPERS)
        if kind in warpers and getattr(each, "min_tokens_to_keep", 1) == 1 and _drops_tokens(each):
            warpers = warpers[warpers.index(kind) + 1 :]  # `sample` applies them once each, in this order
            setattr(choice, _WARPERS[kind], getattr(each, _WARPERS[kind]))
        elif kind is hf.RepetitionPenaltyLogitsProcessor and is_early and not choice.penalised:
            ignored = _listed(0 if each.prompt_ignore_length is None else each.prompt_ignore_length)
            starts = np.broadcast_to(ignored, batch)
            choice.penalty = each.penalty
            choice.penalised = [row[start:] for row, start in zip(input_ids, starts, strict=True)]
        elif kind is hf.MinLengthLogitsProcessor and is_early:
            choice.bans.append((_listed(each.eos_token_id), each.min_length - width))
        elif kind is hf.MinNewTokensLengthLogitsProcessor and is_early:
            choice.bans.append((_listed(each.eos_token_id), each.min_new_tokens + each.prompt_length_to_skip - width))
        elif kind is hf.SuppressTokensLogitsProcessor and is_early:
            choice.bans.append((_listed(each.suppress_tokens), FOREVER))
        elif kind is hf.SuppressTokensAtBeginLogitsProcessor and is_early and each.begin_index == width:
            choice.bans.append((_listed(each.begin_suppress_tokens), 1))
        elif kind is not hf.LogitNormalization:  # which changes no probability
            refuse(_SETTING_OF.get(kind.__name__, f"the logits_processor {kind.__name__}"))
    return choice


def _drops_tokens(warper: Any) -> bool:
    return bool(getattr(warper, "filter_value", -np.inf) == -np.inf)
