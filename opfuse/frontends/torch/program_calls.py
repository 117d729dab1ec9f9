"""The functions through which a partitioned graph calls its programs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from io import BytesIO
from typing import Any, NamedTuple

import torch

from opfuse.program import Program, from_bytes


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    return context


def calling(program: Callable[..., Any], device: torch.device, guarded: Sequence[int]) -> Callable[..., Sequence[Any]]:
    """Returns a function that runs the program and returns a tuple. Dynamo guards the layouts at those positions."""
    if torch.__version__ < (2, 13):
        # With this on, Dynamo misses `weight.data = ...`, which `model.to` does. It cannot be set for this graph alone,
        # since the guards are built after the back end has returned.
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
    device_argument = torch.empty(0, dtype=torch.int8, device=device)
    if isinstance(program, Program):
        program._executable.assume_guarded(guarded)

    def opfuse_program(*arguments: Any) -> Sequence[Any]:
        results = program(device_argument, *arguments)
        return results if isinstance(results, tuple) else (results,)

    return opfuse_program


class SavedCall(NamedTuple):
    """The arguments of `calling`, in a form that can be pickled."""

    program: bytes
    device: torch.device
    guarded: Sequence[int]

    @staticmethod
    def of(program: Program, device: torch.device, guarded: Sequence[int]) -> "SavedCall":
        with on_device(device):
            program._write(file := BytesIO(), with_binaries=True)
        return SavedCall(file.getvalue(), device, guarded)

    def load(self) -> Callable[..., Sequence[Any]]:
        with on_device(self.device):
            return calling(from_bytes(self.program), self.device, self.guarded)
