"""`generate`, the decoding method that `model.generate(custom_generate=...)` takes."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from opfuse.hf import settings
from opfuse.hf.decoder import PREFILL_ROWS
from opfuse.hf.reuse import decoder_for
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

_GENERATE = inspect.unwrap(hf.GenerationMixin.generate).__code__


def _arguments_of_caller() -> Mapping[str, Any]:
    """Returns the arguments of `model.generate`, which passes neither its streamer nor its assistant to a callable."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _GENERATE:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def _until_stopped(
    steps: Iterator[Array], input_ids: Tensor, criteria: hf.StoppingCriteriaList, config: hf.GenerationConfig
) -> Iterator[Array]:
    """Yields the steps until every sequence has ended. As in transformers, padding follows an end token."""
    ends = {end for each in criteria if type(each) is hf.EosTokenCriteria for end in each.eos_token_id.tolist()}
    others = [each for each in criteria if type(each) not in (hf.EosTokenCriteria, hf.MaxLengthCriteria)]
    pad = int(config._pad_token_tensor) if ends else None
    has_ended = np.zeros(len(input_ids), bool)
    for tokens in steps:
        if pad is not None:
            tokens = np.where(has_ended, pad, tokens)
            has_ended |= [token in ends for token in tokens.tolist()]
        if others:
            input_ids = torch.cat([input_ids, torch.as_tensor(tokens[:, None]).to(input_ids)], 1)
            has_ended |= hf.StoppingCriteriaList(others)(input_ids, None).cpu().numpy()
        yield tokens
        if has_ended.all():
            return


def generate(
    model: hf.PreTrainedModel,
    input_ids: Tensor,
    logits_processor: hf.LogitsProcessorList,
    stopping_criteria: hf.StoppingCriteriaList,
    generation_config: hf.GenerationConfig,
    streamer: Any = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Generates with the model compiled by opfuse. Pass this as `model.generate(..., custom_generate=generate)`.

    `model.generate` then also takes `seed`, without which sampling follows `torch.manual_seed`, and `options`: the
    `target`, `rules`, `remarks`, `tf32`, `autotune` and `freeze` of the torch back end.
    """
    caller, config = _arguments_of_caller(), generation_config
    streamer = caller.get("streamer") if streamer is None else streamer
    for name in ("assistant_model", "synced_gpus"):
        if caller.get(name) not in (None, False):
            settings.refuse(name)
    if model.config.is_encoder_decoder:
        settings.refuse(f"{type(model).__name__}, which is an encoder-decoder")
    if seed is not None and (not isinstance(seed, int) or seed < 0):
        raise OpfuseError(f"expected the seed to be an int of 0 or more, got {seed!r}")
    settings.check_config(config)
    ids = input_ids.cpu().numpy()
    prompts = settings.prompts_of(ids, model_kwargs)
    if config.do_sample and seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    choice = settings.choice_of(logits_processor, ids, seed if config.do_sample else None)
    limits = [each.max_length for each in stopping_criteria if type(each) is hf.MaxLengthCriteria]
    count = max(min(limits, default=config.max_length) - ids.shape[1], 1)

    columns = [ids]
    with torch.inference_mode(False), torch.no_grad(), decoder_for(model, options or {}) as decoder:
        if decoder.limits.counts_padding and any(len(each) < ids.shape[1] for each in prompts):
            settings.refuse(f"padded prompts for {type(model).__name__}", "its positions count the padding")
        steps = decoder.tokens(prompts, choice, count, config.prefill_chunk_size or PREFILL_ROWS)
        with decoder.device.current(), closing(steps):
            for tokens in _until_stopped(steps, input_ids, stopping_criteria, config):
                columns.append(tokens)
                if streamer is not None:
                    streamer.put(torch.from_numpy(tokens).long())
    if streamer is not None:
        streamer.end()
    sequences = torch.as_tensor(np.column_stack(columns)).to(input_ids.device, torch.long)
    return hf.generation.GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences
