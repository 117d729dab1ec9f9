"""Starts a command. It installs the Ctrl-C handler first, since importing the command is slow."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import NoReturn

from opfuse.support.files import abandon_writes

_INTERRUPTED = 128 + signal.SIGINT
_YOUNG_OBJECTS = 200_000  # between collections


def launch(module: str, arguments: Sequence[str] | None) -> int:
    """Runs `main` of the named module, and returns the exit status.

    Without `arguments`, the process is the command: it reads `sys.argv`, and Ctrl-C ends it.
    """
    if arguments is None:  # most objects live until the exit, and collecting among them takes a sixth of a short run
        gc.set_threshold(_YOUNG_OBJECTS)
        atexit.register(gc.freeze)
    is_main_thread = threading.current_thread() is threading.main_thread()
    owns_signals = (
        arguments is None and is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    try:
        with _exit_on_interrupt() if owns_signals else nullcontext():
            from opfuse.cli.streams import exit_status

            return exit_status(lambda: import_module(module).main(arguments))
    except KeyboardInterrupt:
        return _INTERRUPTED


def _exit_now(*_: object) -> NoReturn:
    abandon_writes()
    os._exit(_INTERRUPTED)


@contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Makes Ctrl-C end the process at once, without raising KeyboardInterrupt, which imports can swallow or wrap.

    Python runs a handler only once the main thread returns from native code, such as NVRTC or a NumPy product.
    So a second thread also waits for the signal.
    """
    signal.signal(signal.SIGINT, _exit_now)
    import socket

    sender, receiver = socket.socketpair()

    def wait() -> None:
        with receiver:
            while signals := receiver.recv(64):
                if signal.SIGINT in signals:
                    _exit_now()

    threading.Thread(target=wait, name="opfuse-interrupts", daemon=True).start()
    with sender:
        sender.setblocking(False)
        previous = signal.set_wakeup_fd(sender.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            signal.signal(signal.SIGINT, signal.default_int_handler)
