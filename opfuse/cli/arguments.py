"""Parses the command line, and defines the options that the commands share."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.plugins import load_installed, load_named
from opfuse.support.version import VERSION


class ArgumentParser(argparse.ArgumentParser):
    """A parser that follows LLVM's tools: a long option may have one dash, and a value may begin with a dash."""

    pass_flags: Sequence[str] = ()  # names for which `--name=options` means `--passes=name{options}`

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

    def normalize(self, words: Sequence[str]) -> Iterator[str]:
        """Yields each known option as one word, `--option` or `--option=value`, and any other word unchanged."""
        known, remaining = self._option_string_actions, iter(words)
        for word in remaining:
            flag, equals, value = word.partition("=")
            flag = f"-{flag}" if flag.startswith("-") and f"-{flag}" in known else flag
            if word == "--":
                yield from (word, *remaining)
            elif word.startswith("-") and flag.lstrip("-") in self.pass_flags:
                yield f"--passes={flag.lstrip('-')}{{{value}}}"
            elif flag not in known or known[flag].nargs == 0:
                yield f"{flag}{equals}{value}"
            elif (value := value if equals else next(remaining, "--")) == "--":  # argparse would drop a "--"
                self.error(f"argument {'/'.join(known[flag].option_strings)}: expected one argument")
            else:
                yield f"{flag}={value}"

    def error(self, message: str) -> NoReturn:
        raise OpfuseError(f"{message} (see {self.prog} --help)" if "did you mean" not in message else message)


def parse_arguments(make_parser: Callable[[], ArgumentParser], given: Sequence[str] | None) -> argparse.Namespace:
    """Loads the plug-ins, and then parses the command line with a new parser, since their passes become flags."""
    words = sys.argv[1:] if given is None else given
    load_installed()
    for word in make_parser().normalize(words):
        if word == "--":
            break
        if word.startswith("--plugin=") and (name := word.partition("=")[2]):
            load_named(name)
    parser = make_parser()
    options, unknown = parser.parse_known_args(list(parser.normalize(words)))
    for word in unknown:
        flags = [*parser._option_string_actions, *(f"--{name}" for name in parser.pass_flags)]
        kind = "option" if word.startswith("-") else "extra file"
        parser.error(f"unknown {kind} '{word}'{did_you_mean(word.partition('=')[0], flags)}")
    return options
