"""What the two commands share: reading, writing, and failing without a traceback."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from opfuse.support.errors import OpfuseError, Source, did_you_mean
from opfuse.support.plugins import load_installed, load_named
from opfuse.support.version import VERSION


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
            "--plugin",
            action="append",
            default=[],
            metavar="FILE.py",
            help="load a Python file or module first",
        )

    def read(self, given: Sequence[str] | None) -> argparse.Namespace:
        """As in LLVM's tools, a long option may have one dash."""
        known = self._option_string_actions
        words = [
            f"-{word}" if f"-{word.partition('=')[0]}" in known else word
            for word in (sys.argv[1:] if given is None else given)
        ]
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
    words = sys.argv[1:] if given is None else given
    for word, following in pairwise([*words, ""]):
        flag, _, attached = word.partition("=")
        if flag in ("--plugin", "-plugin") and (attached or following):
            load_named(attached or following)


def read_source(file: str) -> Source:
    return Source.decode("<stdin>", sys.stdin.buffer.read()) if file == "-" else Source.read(file)


def write_output(file: str, contents: bytes) -> None:
    """Replaces the file in one step, so that a failure leaves what was there."""
    if file == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(contents)
        sys.stdout.buffer.flush()
        return
    path = Path(file)
    try:
        if path.exists() and not path.is_file():  # such as /dev/null, or a pipe
            path.write_bytes(contents)
            return
        path = path.resolve()
        draft = path.with_name(f".opfuse-{os.getpid()}.part")
        try:
            draft.write_bytes(contents)
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OpfuseError(f"cannot write {file}: {error.strerror}") from None


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except OpfuseError as error:
        print(error, file=sys.stderr)
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1
