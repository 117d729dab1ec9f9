"""Runs a function of the `opf` or `kernel` level in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opfuse.backends.base.backend import Backend, EntryPoint, Executable
from opfuse.dialects.values import element, is_index
from opfuse.reference.interpreter import interpret
from opfuse.runtime.arrays import Argument


class CpuExecutable(Executable):
    device_name = "the NumPy interpreter"

    def __init__(self, entry: EntryPoint) -> None:
        self._function, self._signature = entry.function, entry.signature
        self._constants = entry.constants

    def run(self, arguments: Sequence[Argument]) -> list[Any]:
        self._signature.check(arguments)
        arguments = [*arguments, *self._constants]
        on_host = [each if isinstance(each, int) else each.framework.to_host(each.array) for each in arguments]
        computed, terminator = interpret(self._function, on_host), self._function.get_return_op()
        assert terminator is not None
        with np.errstate(over="ignore"):
            return [
                int(array) if is_index(value) else np.array(array, element(value).dtype, order="C")
                for value, array in zip(terminator.operands, computed, strict=True)
            ]


class CpuBackend(Backend):
    name, targets = "CPU", ("cpu",)

    def best_target(self, required: bool) -> str:
        return "cpu"

    def load(self, entry: EntryPoint) -> Executable:
        return CpuExecutable(entry)

    def explain(self, error: Exception) -> str | None:
        return "out of memory" if isinstance(error, MemoryError) else None
