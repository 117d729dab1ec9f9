"""What the decoding loop needs of the device: its arrays, a step that is cheap to repeat, and the tokens back."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from opfuse.backends import registry
from opfuse.runtime.arrays import to_host
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError


class Device:
    """The host, for the `cpu` target. It has no queue, so each step's tokens are read at once."""

    has_graphs = False  # if so, it has `repeatable`, and `fetch` does not wait
    shares_weights = True  # with the model, so that it sees a change to one

    def __init__(self, target: str, place: torch.device) -> None:
        self.target, self.place = target, place

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def upload(self, array: Array | Tensor, into: Any = None) -> Any:
        """Returns the array on the device. `into` is an earlier one of its shape, whose memory it may take."""
        return array if isinstance(array, Tensor) else torch.from_numpy(array.copy())

    def enlarged(self, pool: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        """Returns an array of that shape, which begins with the contents of `pool` unless that is None."""
        larger = torch.zeros(shape, dtype=dtype, device=self.place)
        if pool is not None:
            larger[: pool.shape[0]] = pool
        return larger

    def repeatable(self, step: Callable[[], object]) -> Callable[[], object]:
        """Returns a function that does what `step` does, which always launches the same work on the same arrays."""
        return step

    def meanwhile(self, calls: Sequence[Callable[[], object]]) -> AbstractContextManager[Any]:
        """Returns a context during which the calls may run in other threads, so that their kernels build together."""
        return nullcontext()

    def fetch(self, tokens: Any) -> Callable[[], Array]:
        """Starts to read the array's present contents, and returns a function that waits for them."""
        copy = to_host(tokens).copy()
        return lambda: copy


class _WebGpu(Device):
    shares_weights = False

    def upload(self, array: Array | Tensor, into: Any = None) -> Any:
        return registry.to_webgpu(array, self.target)

    def enlarged(self, pool: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        larger = to_host(torch.zeros(shape, dtype=dtype, device="cpu"))
        if pool is not None:
            larger[: pool.shape[0]] = to_host(pool)
        return self.upload(larger)


class _Cuda(Device):
    has_graphs = True

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.place)  # type: ignore[no-any-return, unused-ignore]

    def upload(self, array: Array | Tensor, into: Any = None) -> Any:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)  # so a moved model frees its memory
        return tensor.to(self.place, non_blocking=True) if into is None else into.copy_(tensor, non_blocking=True)

    def repeatable(self, step: Callable[[], object]) -> Callable[[], object]:
        graphs: list[torch.cuda.CUDAGraph] = []

        def run() -> None:
            if graphs:
                graphs[0].replay()
                return
            step()  # which plans the launches and builds their kernels
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
            graphs.append(graph)

        return run

    @contextmanager
    def meanwhile(self, calls: Sequence[Callable[[], object]]) -> Iterator[None]:
        stream = torch.cuda.current_stream()

        def run(call: Callable[[], object]) -> None:
            torch.cuda.set_stream(stream)  # and its device, for this thread alone
            call()

        with ThreadPoolExecutor() as threads:
            running = [threads.submit(run, each) for each in calls]
            yield
        for each in running:
            each.result()

    def fetch(self, tokens: Any) -> Callable[[], Array]:
        pinned, arrived = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def wait() -> Array:
            arrived.synchronize()
            return to_host(pinned).copy()

        return wait


def device_for(target: str, place: torch.device) -> Device:
    """Returns the device for a model that is at `place`. "auto" is the model's own."""
    if place.type not in ("cpu", "cuda"):
        raise OpfuseError(f"expected the model to be on a CPU or a CUDA device, got {place}")
    backend = registry.backend_for(place.type if target == "auto" else target)
    if backend is registry.backend_for("webgpu"):
        return _WebGpu(target, place)
    if backend is not registry.backend_for(place.type):
        raise OpfuseError(f"the target '{target}' cannot run a model that is on {place}")
    return (_Cuda if place.type == "cuda" else Device)(place.type if target == "auto" else target, place)
