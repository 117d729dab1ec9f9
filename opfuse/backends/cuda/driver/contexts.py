"""CUDA contexts. A call runs in the context of its stream, and leaves the caller's context stack as it found it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from opfuse.backends.cuda.driver.discovery import current_device, gpu, load_cupy, load_driver
from opfuse.backends.cuda.driver.driver import checked, relaxed_capture_mode

# The built-in streams belong to the current context. Handle 0 is never passed to the driver: it means either of
# them, depending on how cuda-bindings is configured.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_DOING = "switching contexts"


@dataclass(frozen=True, eq=False)
class Context:
    """One object for each context, so that it can key the modules, memory and plans that belong to the context."""

    handle: int
    device: int
    multiprocessors: int  # a green context has only some of the device's


# A primary context is retained, so its handle identifies it. Any other's handle may be reused once it is destroyed.
_contexts: dict[int | tuple[int, int], Context] = {}


def current_handle() -> int:
    """Returns the handle of this thread's current context, or 0 if there is none."""
    return int(load_driver().cuCtxGetCurrent()[1] or 0)


def context_of(stream: int) -> Context | None:
    """Returns the context that the stream's work runs in, or None for a built-in stream with no context current."""
    driver = load_driver()
    found = driver.cuStreamGetCtx(stream)
    if found[0] and stream > PER_THREAD_STREAM:  # some CUDA 12 drivers answer that only for a stream that is not green
        found = driver.cuCtxFromGreenCtx(checked(driver.cuStreamGetGreenCtx(stream), "asking about a stream"))
    return None if found[0] else _contexts.get(handle := int(found[1])) or _describe(handle)


def _describe(handle: int) -> Context:
    driver = load_driver()
    key = (handle, int(checked(driver.cuCtxGetId(handle), _DOING)))
    if key in _contexts:
        return _contexts[key]
    with pushed(handle), relaxed_capture_mode():
        device = int(checked(driver.cuCtxGetDevice(), _DOING))
        multiprocessors = gpu(device).multiprocessors
        if handle == _primary_handle(device):
            return _contexts.setdefault(handle, Context(handle, device, multiprocessors))
        with suppress(RuntimeError, AttributeError):  # CUDA before 12.4 has neither this call nor green contexts
            status, resource = driver.cuCtxGetDevResource(handle, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
            multiprocessors = multiprocessors if status else resource.sm.smCount
    return _contexts.setdefault(key, Context(handle, device, multiprocessors))


@cache
def _primary_handle(device: int) -> int:
    return int(checked(load_driver().cuDevicePrimaryCtxRetain(device), _DOING))


@contextmanager
def pushed(handle: int) -> Iterator[None]:
    """Makes the context current for the block. A `cudaSetDevice` in the block replaces only this stack entry."""
    driver = load_driver()
    checked(driver.cuCtxPushCurrent(handle), _DOING)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def on_device(device: int) -> AbstractContextManager[None]:
    """Pushes the caller's context if it is on this device, and otherwise the device's primary context."""
    if (handle := current_handle()) and current_device() == device:
        return pushed(handle)
    runtime = load_cupy().cuda.runtime
    if runtime.getDevice() != device:
        return pushed(_primary_handle(device))
    if not current_handle():  # a new thread
        runtime.setDevice(device)
    return pushed(current_handle())


@contextmanager
def copying_on(device: int) -> Iterator[None]:
    """Wraps one of CuPy's copies, which call `cudaSetDevice` and so run in the primary context.

    That call would drop a context that the caller has pushed, and that context's work is not ordered with the copy.
    """
    with on_device(device):
        is_other = current_handle() != _primary_handle(device)
        if is_other:
            checked(load_driver().cuCtxSynchronize(), _DOING)
        yield
        if is_other:
            checked(load_driver().cuCtxSynchronize(), _DOING)


@contextmanager
def in_context_of(stream: int, device: int) -> Iterator[Context]:
    """Makes the context of a stream of this device current for the block."""
    with on_device(device):
        context = context_of(stream) or _describe(current_handle())
        with pushed(context.handle):
            yield context
