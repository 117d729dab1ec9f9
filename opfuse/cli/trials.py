"""Runs one candidate of opfuse-reduce in a process of its own, so that a crash or a hang does not end the search."""

import multiprocessing
import os
import re
import subprocess
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from opfuse.cli import run_main
from opfuse.support.errors import OpfuseError

_PARTICULARS = re.compile(r"(?<=check failed).*|%\w+|tensor<.*?>|\[.*?\]|\d+", re.DOTALL)


@dataclass(frozen=True)
class Failure:
    """Two failures are equal if they are of one kind, whatever the places, names and numbers in their messages."""

    kind: str
    message: str = field(compare=False)


_TIMED_OUT = Failure("timeout", "it ran out of time")


def run_test(command: Sequence[str], timeout: float) -> Failure | None:
    """Runs the user's own test. As for mlir-reduce, an exit status other than 0 means that the failure is there."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return _TIMED_OUT
    except OSError as error:
        raise OpfuseError(f"cannot run {command[0]}: {error.strerror}") from None
    return Failure(str(done.returncode), f"the test exits with {done.returncode}") if done.returncode else None


def run_checked(arguments: Sequence[str], timeout: float) -> Failure | None:
    """Runs opfuse-run, in a fork of a process that has imported it and has touched no device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opfuse.cli.warm_up"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(list(arguments), sender))
    with receiver:
        with sender:
            process.start()
        try:
            failure: Failure | None = receiver.recv() if receiver.poll(timeout) else _TIMED_OUT
        except EOFError:
            process.join()
            failure = Failure(str(process.exitcode), f"the process ends with status {process.exitcode}")
        finally:
            process.kill()
            process.join()
    return failure


def _run(arguments: Sequence[str], sender: Connection) -> None:
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    failure = None
    try:
        run_main.main(arguments)
    except OpfuseError as error:
        message = error.message.partition("\n")[0]
        failure = Failure(_PARTICULARS.sub("", message), message)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        failure = Failure(where, f"{where}: {error}".partition("\n")[0])
    sender.send(failure)
