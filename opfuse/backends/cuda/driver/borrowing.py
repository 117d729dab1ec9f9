"""Orders a call against other libraries than the one whose stream and allocator it uses.

They have queued their work on their own streams, and would reuse an array's memory as soon as it is dropped.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked, new_event
from opfuse.backends.cuda.driver.keep_alive import keep_until_done, release_finished
from opfuse.runtime.arrays import Argument, ArrayInfo

_DOING = "ordering streams"


def _wait(stream: int, awaited: int) -> None:
    driver, event = load_driver(), new_event()
    checked(driver.cuEventRecord(event, awaited), _DOING)
    checked(driver.cuStreamWaitEvent(stream, event, 0), _DOING)
    driver.cuEventDestroy(event)


@contextmanager
def borrowing(arguments: Sequence[Argument], framework: CudaFramework, device: int) -> Iterator[None]:
    """Runs the block's launches after the other libraries' queued work, and before their later work.

    It does nothing during a capture: that stream cannot wait for another, and the graph's owner keeps its arrays.
    """
    on_gpu = [each for each in arguments if isinstance(each, ArrayInfo) and each.device is not None]
    others = [each for each in on_gpu if each.is_lent or each.framework is not framework]
    own = framework.stream(device)
    if not others or checked(load_driver().cuStreamIsCapturing(own), _DOING):
        yield
        return
    streams = {each.framework.stream(device) for each in others if isinstance(each.framework, CudaFramework)} - {own}
    for stream in streams:
        _wait(own, stream)
    yield
    for stream in streams:  # its library may be about to read a donated array, or to write any
        _wait(stream, own)
    release_finished()  # at every call, since lent arrays may be large
    if lent := [each for each in others if each.is_lent]:
        keep_until_done(lent, own)
