"""The entry point of opfuse-opt. It imports nothing slow, so that Ctrl-C is handled from the start."""

import sys
from collections.abc import Sequence

from opfuse.cli.launch import launch


def main(arguments: Sequence[str] | None = None) -> int:
    return launch("opfuse.cli.opt_main", arguments)


if __name__ == "__main__":
    sys.exit(main())
