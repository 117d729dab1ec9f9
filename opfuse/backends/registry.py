"""The back ends, and the choice of one for a target's name."""

import sys
import warnings
from functools import cache

from opfuse.backends.base.backend import Backend
from opfuse.backends.cpu.backend import CpuBackend
from opfuse.backends.cuda.backend import CudaBackend
from opfuse.backends.webgpu.backend import WebGpuBackend
from opfuse.backends.webgpu.driver.arrays import to_webgpu as to_webgpu
from opfuse.runtime.arrays import DEVICE_DESCRIBERS
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.plugins import load_installed

DEFAULT_TARGET = "sm_90a"  # what passes lower for when no device is involved
BACKENDS: list[Backend] = [CpuBackend()]  # in the order that "auto" prefers


def _names(backend: Backend) -> set[str]:
    return {name for name in (*backend.targets, backend.alias) if name is not None}


def register(backend: Backend) -> None:
    """Adds a back end. "auto" tries it after those registered before it, and before the CPU."""
    for name in _names(backend) & {"auto"}.union(*map(_names, BACKENDS)):
        raise OpfuseError(f"there is already a target named '{name}'")
    BACKENDS.insert(-1, backend)
    DEVICE_DESCRIBERS.append(backend.describe)


register(CudaBackend())
register(WebGpuBackend())


def target_names() -> list[str]:
    """Returns every name that `compile` takes as its target."""
    load_installed()
    return ["auto", *sorted(name for backend in BACKENDS for name in _names(backend))]


def backend_for(target: str) -> Backend:
    """Returns the back end that has a target or an alias of that name."""
    known = target_names()
    if target not in known[1:]:
        hint = did_you_mean(str(target), known)
        raise OpfuseError(f"expected one of the targets {', '.join(known)}, got '{target}'{hint}")
    return next(backend for backend in BACKENDS if target in _names(backend))


def resolve(name: str, lowered_for: str | None) -> str:
    """Returns the target that a name stands for. A program that is already lowered keeps its own."""
    backend = None if name == "auto" else backend_for(name)
    if lowered_for is not None:
        if name not in ("auto", lowered_for, backend_for(lowered_for).alias):
            raise OpfuseError(f"this program is already lowered for {lowered_for}, so it cannot run on {name}")
        return lowered_for
    if backend is None:
        return auto_target()
    return (name == backend.alias and backend.best_target(required=True)) or name


def auto_target(failure: tuple[Backend, OpfuseError] | None = None) -> str:
    """Returns the best target that has a usable device, and warns once if a device had to be passed over.

    `failure` is a back end that could not load the program, and its error. Only later ones are then tried.
    """
    load_installed()
    for backend in BACKENDS[BACKENDS.index(failure[0]) + 1 if failure else 0 :]:
        try:
            target = backend.best_target(required=False)
        except OpfuseError as error:
            target, failure = None, failure or (backend, error)
        if target is not None:
            if failure:
                _warn_once(f"opfuse runs on the {target} target, and not on {failure[0].name}: {failure[1].message}")
            return target
    assert failure is not None  # the CPU's, which is last
    raise failure[1]


@cache
def _warn_once(message: str) -> None:
    """Warns at the nearest caller that is outside opfuse."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("opfuse", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
