"""A disk cache that many processes can share. A damaged or unwritable one costs time, never a result."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("OPFUSE_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "opfuse"


def _path(key: str) -> Path:
    return directory() / hashlib.sha256(key.encode()).hexdigest()


def read(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == digest else None


def write(key: str, contents: bytes) -> None:
    with suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=directory(), suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(contents).digest() + contents)
            os.replace(draft, _path(key))  # readers see all of an entry or none of it
        finally:
            Path(draft).unlink(missing_ok=True)
