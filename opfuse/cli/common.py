"""What the two commands share: reading, writing, and failing without a traceback."""

import argparse
import os
import re
import stat
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from opfuse.support.errors import OpfuseError, Source, did_you_mean
from opfuse.support.plugins import load_installed, load_named
from opfuse.support.version import VERSION

_OPEN_STREAM = re.compile(r"/dev/(stdout|stderr|fd/\d+)")


def _words(given: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The command line before any "--", and from there on."""
    words = list(sys.argv[1:] if given is None else given)
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end:]


class ArgumentParser(argparse.ArgumentParser):
    also_suggest: Sequence[str] = ()  # options that are handled before it sees them

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, usage=f"{name} [options] [file]", description=description, allow_abbrev=False)
        self.add_argument("file", nargs="?", default="-", help='an .mlir file; "-" or none reads standard input')
        self.add_argument("--version", action="version", version=f"opfuse {VERSION}")
        self.add_argument(
            "--rules", action="append", default=[], type=Path, metavar="FILE", help="apply these rules too"
        )
        self.add_argument(
            "--plugin", action="append", default=[], metavar="FILE.py", help="load a Python file or module first"
        )

    def read(self, given: Sequence[str] | None, respell: Callable[[str], str] = str) -> argparse.Namespace:
        """As in LLVM's tools, a long option may have one dash. `respell` sees each word before any "--"."""
        known = self._option_string_actions
        flags, files = _words(given)
        words = [f"-{word}" if f"-{word.partition('=')[0]}" in known else word for word in map(respell, flags)] + files
        options, unknown = self.parse_known_args(words)
        for word in unknown:
            kind = "option" if word.startswith("-") else "extra file"
            self.error(f"unknown {kind} '{word}'{did_you_mean(word.partition('=')[0], [*known, *self.also_suggest])}")
        return options

    def error(self, message: str) -> NoReturn:
        raise OpfuseError(f"{message} (see {self.prog} --help)" if "did you mean" not in message else message)


def load_plugins(given: Sequence[str] | None) -> None:
    """Before the other options are read, since a plug-in's passes become options."""
    load_installed()
    for word, following in pairwise([*_words(given)[0], ""]):
        flag, _, attached = word.partition("=")
        if flag in ("--plugin", "-plugin") and (attached or following):
            load_named(attached or following)


def read_source(file: str) -> Source:
    if file != "-":
        return Source.read(file)
    if sys.stdin is None:
        raise OpfuseError("cannot read standard input: it is closed")
    return Source.decode("<stdin>", sys.stdin.buffer.read())


def write_output(file: str, contents: bytes) -> None:
    if file == "-":
        if sys.stdout is None:
            raise OpfuseError("cannot write standard output: it is closed")
        sys.stdout.flush()
        sys.stdout.buffer.write(contents)
        return
    try:
        _write_file(file, contents)
    except OSError as error:
        raise OpfuseError(f"cannot write {file}: {error.strerror}") from None


def _write_file(file: str, contents: bytes) -> None:
    """Replaces an ordinary file in one step, so that a failure leaves what was there."""
    try:
        mode = os.stat(file).st_mode
    except FileNotFoundError:
        mode = None
        if not os.path.basename(file):
            raise
    if mode is not None and (not stat.S_ISREG(mode) or _OPEN_STREAM.fullmatch(file)):  # such as /dev/null, or a pipe
        with open(file, "ab") as stream:
            stream.write(contents)
        return
    path = Path(file).resolve()
    draft = path.with_name(f".opfuse-{os.getpid()}.part")
    try:
        draft.write_bytes(contents)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def exit_status(command: Callable[[], int]) -> int:
    try:
        status = command()
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except OpfuseError as error:
        print(error, file=sys.stderr)
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # or else the reader, such as head, has what it wanted
            print(f"error: {error}", file=sys.stderr)
        _drop_unwritten_output()
    return 1


def _drop_unwritten_output() -> None:
    """Python would try it again on the way out, and report that too."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
