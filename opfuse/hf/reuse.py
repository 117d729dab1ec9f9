"""Keeps a model's decoder from one `generate` to the next, for as long as the model stays the same."""

import operator
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from opfuse.hf.decoder import Decoder
from opfuse.hf.devices import device_for
from opfuse.hf.tracing import trace
from opfuse.recipe import pipeline_for
from opfuse.support.collector import collector_paused
from opfuse.support.errors import OpfuseError, did_you_mean

_ATTRIBUTE = "_opfuse_compiled"
_DEFAULTS = {"target": "auto", "rules": (), "remarks": None, "tf32": None, "autotune": False, "freeze": False}
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(eq=False)
class _Snapshot:
    """What a decoder was made from."""

    objects: list[object]  # which must stay the same ones
    values: list[object]  # which must stay equal

    def matches(self, other: "_Snapshot") -> bool:
        is_same = len(self.objects) == len(other.objects) and all(map(operator.is_, self.objects, other.objects))
        return is_same and self.values == other.values


class _Kept:
    """The attribute of the model that holds its decoder."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.decoder: Decoder | None = None
        self.snapshot = _Snapshot([], [])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()  # a copy of the model starts afresh


def _checksum(tensor: Tensor) -> bytes:
    """Returns sums of the tensor's words, in 1,021 interleaved lanes, so that moving elements shows too."""
    contents = tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy()
    whole = len(contents) // (8 * 1021) * 8 * 1021
    return bytes(contents[:whole].view(np.uint64).reshape(-1, 1021).sum(0).tobytes() + contents[whole:].tobytes())


def _snapshot(model: PreTrainedModel, options: Mapping[str, Any], shares_weights: bool) -> _Snapshot:
    """Takes the modules, their attributes and hooks, the config, and the tensors' places."""
    objects = [each for name, each in vars(model).items() if name[0] != "_" and name != "generation_config"]
    modules, tensors = [model], list[Any]()
    for module in modules:
        own = vars(module)
        modules += [each for each in own["_modules"].values() if each is not None]
        tensors += (*own["_parameters"].values(), *own["_buffers"].values())
        objects += (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
        if module is not model:  # in which transformers keeps its own caches
            objects += own.values()
    plain = []
    for each in tensors:
        if type(each) not in _PLAIN and hasattr(each, "__tensor_flatten__"):  # such as a quantised weight
            tensors += [getattr(each, name) for name in each.__tensor_flatten__()[0]]
        elif each is not None:
            plain.append(each)
    values = [options, dict(vars(model.config.get_text_config(decoder=True)))]
    places: list[object] = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in plain]
    if options["freeze"]:
        places += [each._version for each in plain if not each.is_inference()]
    elif not shares_weights:
        places += map(_checksum, plain)
    return _Snapshot([*objects, *modules[1:], *tensors], [*values, *places])


@contextmanager
def decoder_for(model: PreTrainedModel, given: Mapping[str, Any]) -> Iterator[Decoder]:
    """Lends the model's decoder to one thread, after tracing and compiling the model if it is new or has changed."""
    for name in given.keys() - _DEFAULTS:
        raise OpfuseError(f"opfuse.hf.generate has no option '{name}'{did_you_mean(str(name), _DEFAULTS)}")
    options: dict[str, Any] = {**_DEFAULTS, **given}
    if options["tf32"] is None:
        options["tf32"] = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    kept, device = vars(model).setdefault(_ATTRIBUTE, _Kept()), device_for(options["target"], model.device)
    with kept.lock:
        if kept.decoder is None or not kept.snapshot.matches(_snapshot(model, options, device.shares_weights)):
            kept.decoder = None
            pipeline = pipeline_for(options["rules"], options["remarks"])
            passed_on = {name: options[name] for name in ("freeze", "tf32", "autotune")}
            with collector_paused():
                kept.decoder = Decoder(trace(model), device, pipeline=pipeline, **passed_on)
            kept.snapshot = _snapshot(model, options, device.shares_weights)
        yield kept.decoder


def release(model: PreTrainedModel) -> None:
    """Frees the program, the graphs and the cache that `generate` keeps for the model."""
    vars(model).pop(_ATTRIBUTE, None)
