"""The commands' input and output. A failure to read or write becomes a message and an exit status."""

import errno
import io
import os
import re
import select
import stat
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from opfuse.support.errors import OpfuseError, Source
from opfuse.support.files import replace_file

_OPEN_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr)|/(dev|proc/self)/fd/\d+")


def read_source(file: str) -> Source:
    """Reads a file, or standard input for "-"."""
    if file != "-":
        return Source.read(file)
    if sys.stdin is None:
        raise OpfuseError("cannot read standard input: it is closed")
    with suppress(OSError):
        os.set_blocking(sys.stdin.fileno(), True)  # or `read` returns only what has arrived so far
    try:
        return Source.decode("<stdin>", sys.stdin.buffer.read())
    except OSError as error:
        raise OpfuseError(f"cannot read standard input: {error.strerror}") from None


def write_output(file: str, contents: bytes) -> None:
    """Writes a file, or standard output for "-"."""
    if file == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(contents)
        return
    try:
        _write_file(file, contents)
    except OSError as error:
        raise OpfuseError(f"cannot write {file}: {error.strerror}") from None


def _write_file(file: str, contents: bytes) -> None:
    """Replaces a regular file atomically where its folder allows that, so that a failure leaves the old contents."""
    try:
        old = os.stat(file)
    except FileNotFoundError:
        if not os.path.basename(file):
            raise
        return replace_file(os.path.realpath(file), contents)
    is_stream = not stat.S_ISREG(old.st_mode) or _OPEN_DESCRIPTOR.fullmatch(file)  # such as /dev/null, or a pipe
    if not is_stream:
        os.close(os.open(file, os.O_WRONLY))  # renaming over a file would ignore its own permissions
        try:
            return replace_file(os.path.realpath(file), contents, like=old)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):  # EBUSY: a mounted file
                raise
    with open(file, "ab" if is_stream else "wb") as stream:
        stream.write(contents)


class _Descriptor(io.RawIOBase):
    """Standard output or error, unbuffered, which writes every byte or else records that it failed.

    Python's own streams drop the rest of a short write under PYTHONUNBUFFERED, and are None when closed.
    """

    def __init__(self, number: int | None, is_stderr: bool) -> None:
        self._number, self._is_stderr = number, is_stderr
        self.has_failed = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return super().fileno() if self._number is None else self._number

    def isatty(self) -> bool:
        return self._number is not None and os.isatty(self._number)

    def write(self, data: Any) -> int:
        """Writes all of the data. A failure on standard error does not raise, so that the result is still written."""
        left = memoryview(data).cast("B")
        size = len(left)
        if self._number is None and size and not self._is_stderr:
            raise OpfuseError("cannot write standard output: it is closed")
        while left and self._number is not None:
            try:
                left = left[os.write(self._number, left) :]
            except BlockingIOError:
                select.select([], [self._number], [])
            except OSError as error:
                self.has_failed = True
                if self._is_stderr:
                    break
                if isinstance(error, BrokenPipeError):
                    raise
                raise OpfuseError(f"cannot write standard output: {error.strerror}") from None
        return size


def _checked(stream: TextIO | None, is_stderr: bool) -> TextIO:
    """Returns the stream over a `_Descriptor`, or unchanged if it has no descriptor, as when it is in memory."""
    number, encoding = None, "utf-8"
    if stream is not None:
        try:
            number, encoding = stream.buffer.fileno(), stream.encoding
            stream.flush()
        except (AttributeError, OSError):
            return stream
    raw: Any = _Descriptor(number, is_stderr)
    return io.TextIOWrapper(raw, encoding, errors="backslashreplace", write_through=True)


def exit_status(command: Callable[[], int]) -> int:
    """Runs the command and returns its status, or 1 if it raised an error or some of its output was lost."""
    stdout, stderr = _checked(sys.stdout, False), _checked(sys.stderr, True)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            status = command()
            lost = any(getattr(getattr(each, "buffer", None), "has_failed", False) for each in (stdout, stderr))
            return 1 if lost else status
        except OpfuseError as error:
            print(error, file=stderr)
        except MemoryError:
            print("error: out of memory", file=stderr)
        except BrokenPipeError:  # the reader, such as head, has exited
            pass
        except OSError as error:
            print(f"error: {error}", file=stderr)
    return 1
