"""Replaces files atomically, so that a reader or a failure never sees half of one."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

TEMPORARY_NAME = r"\.?opfuse-\w+\.part"  # a regular expression

_temporaries: set[str] = set()
_lock = threading.RLock()


def replace_file(path: str, contents: bytes, like: os.stat_result | None = None) -> None:
    with replacing(path, like) as file:
        file.write(contents)


@contextmanager
def replacing(path: str, like: os.stat_result | None = None) -> Iterator[IO[bytes]]:
    """Yields a temporary file beside `path`, and then renames it to `path`.

    The file gets the mode and, where allowed, the owner of `like`. Without that, its mode is 0666 less the umask.
    """
    temporary = os.path.join(os.path.dirname(path), f".opfuse-{os.urandom(8).hex()}.part")
    mode = 0o666 if like is None else 0o600
    try:
        with _lock:
            _temporaries.add(temporary)
            file = open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        with file:
            yield file
        if like is not None:
            for owner in (like.st_uid, -1):  # only root may give a file away, but others may set its group
                with suppress(OSError, AttributeError):  # Windows has no chown
                    os.chown(temporary, owner, like.st_gid)
            os.chmod(temporary, stat.S_IMODE(like.st_mode))
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
        _temporaries.discard(temporary)


def abandon_writes() -> None:
    """Removes the temporary files of all threads, and blocks all later writes. Call it just before `os._exit`."""
    _lock.acquire()
    for temporary in list(_temporaries):
        with suppress(OSError):
            os.unlink(temporary)
