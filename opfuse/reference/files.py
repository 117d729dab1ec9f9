"""Reads arrays from .npy, .npz and .safetensors files. Pickles are refused."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from opfuse.support.elements import BF16, F8E4M3FN, F8E5M2, UI8, Array, Element
from opfuse.support.errors import OpfuseError

_ARCHIVES = (".npz", ".safetensors")
_BYTES = {"F8_E4M3": F8E4M3FN, "F8_E5M2": F8E5M2, "F8_E8M0": UI8}  # the last is read as its biased exponents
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
    """Returns the array in native byte order. NumPy's files have no bf16 or FP8, so raw values or f32 become those."""
    if not of.is_in_numpy and array.dtype == np.dtype(f"V{of.size}"):
        return array.view(of.dtype)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("="))
    return of.stored(array) if not of.is_in_numpy and array.dtype == np.float32 else array


def _read_bytes(path: Path, name: str, of: Element) -> Array:
    """Returns a tensor of one-byte floats, which safetensors cannot hand to NumPy. It has checked the file's header."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, stop = entry["data_offsets"]
        return np.fromfile(file, np.uint8, stop - start, offset=start).view(of.dtype).reshape(entry["shape"])


def read_archive(path: Path, wanted: Mapping[str, Element]) -> dict[str, Array]:
    """Returns those of the wanted arrays that a .npz or .safetensors file contains."""
    from safetensors import safe_open

    with _reading(path, "a .safetensors or .npz file"):
        if path.suffix.lower() == ".safetensors":
            _ = BF16.dtype  # imports ml_dtypes, which registers the name "bfloat16" with NumPy
            with safe_open(path, "numpy") as file:
                kinds = {name: _BYTES.get(file.get_slice(name).get_dtype()) for name in wanted.keys() & file.keys()}
                found = {x: _read_bytes(path, x, of) if of else file.get_tensor(x) for x, of in kinds.items()}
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
