"""The entry point of opfuse-reduce. It handles Ctrl-C itself, to keep its progress."""

import sys
from collections.abc import Sequence

from opfuse.cli.launch import launch


def main(arguments: Sequence[str] | None = None) -> int:
    return launch("opfuse.cli.reduce_main", sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    sys.exit(main())
