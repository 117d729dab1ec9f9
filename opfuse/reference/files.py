"""Reads arrays from .npy, .npz and .safetensors files. Pickles are refused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from opfuse.support.elements import BF16, Array, Element
from opfuse.support.errors import OpfuseError

_ARCHIVES = (".npz", ".safetensors")
# What NumPy raises on a damaged file.
_HEADER_ERRORS = (ValueError, TypeError, AttributeError, SyntaxError, TokenError)
_ARCHIVE_ERRORS = (EOFError, NotImplementedError, BadZipFile, ZlibError)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except OSError as error:
        raise OpfuseError(f"cannot read {path}: {error.strerror or error}") from None
    except (*_HEADER_ERRORS, *_ARCHIVE_ERRORS, SafetensorError):
        raise OpfuseError(f"expected {path} to be {kind} of numbers; pickles are refused") from None


def _decoded(array: Array, of: Element) -> Array:
    """Returns the array in native byte order. NumPy's files have no bf16, so raw 2-byte values or f32 convert to it."""
    if of is BF16 and array.dtype == np.dtype("V2"):
        return array.view(of.dtype)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("="))
    return array.astype(of.dtype) if of is BF16 and array.dtype == np.float32 else array


def read_archive(path: Path, wanted: Mapping[str, Element]) -> dict[str, Array]:
    """Returns those of the wanted arrays that a .npz or .safetensors file contains."""
    from safetensors import safe_open

    with _reading(path, "a .safetensors or .npz file"):
        if path.suffix.lower() == ".safetensors":
            _ = BF16.dtype  # imports ml_dtypes, which registers the name "bfloat16" with NumPy
            with safe_open(path, "numpy") as file:
                found = {name: file.get_tensor(name) for name in wanted.keys() & file.keys()}
        else:
            with np.load(path, allow_pickle=False) as archive:
                found = {name: archive[name] for name in wanted.keys() & archive.keys()}
        return {name: _decoded(array, wanted[name]) for name, array in found.items()}


def read_array(path: Path, name: str, of: Element) -> Array:
    """Returns the array in a .npy file, or the array of that name in an archive."""
    if path.suffix.lower() in _ARCHIVES:
        if name not in (found := read_archive(path, {name: of})):
            raise OpfuseError(f"{path} has no array named '{name}'")
        return found[name]
    with _reading(path, "a .npy file"):
        return _decoded(np.load(path, allow_pickle=False), of)
