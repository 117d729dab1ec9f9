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


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except OSError as error:
        raise OpfuseError(f"cannot read {path}: {error.strerror or error}") from None
    except (
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        SyntaxError,
        NotImplementedError,
        TokenError,
        BadZipFile,
        ZlibError,
        SafetensorError,
    ):
        raise OpfuseError(f"expected {path} to be {kind} of numbers; pickles are refused") from None


def _as_stored_for(array: Array, of: Element) -> Array:
    """NumPy's formats have no bf16, so raw pairs of bytes or f32 stand for it."""
    if of is BF16 and array.dtype == np.dtype("V2"):
        return array.view(of.dtype)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("="))
    return array.astype(of.dtype) if of is BF16 and array.dtype == np.float32 else array


def read_archive(path: Path, wanted: Mapping[str, Element]) -> dict[str, Array]:
    """Those of the wanted arrays that it has."""
    from safetensors import safe_open

    with _reading(path, "a .safetensors or .npz file"):
        if path.suffix.lower() == ".safetensors":
            _ = BF16.dtype  # NumPy knows it by name once it is loaded
            with safe_open(path, "numpy") as file:
                found = {name: file.get_tensor(name) for name in wanted.keys() & file.keys()}
        else:
            with np.load(path, allow_pickle=False) as archive:
                found = {name: archive[name] for name in wanted.keys() & archive.keys()}
        return {name: _as_stored_for(array, wanted[name]) for name, array in found.items()}


def read_array(path: Path, name: str, of: Element) -> Array:
    """The one array of a .npy file, or the one of that name in an archive."""
    if path.suffix.lower() in _ARCHIVES:
        if name not in (found := read_archive(path, {name: of})):
            raise OpfuseError(f"{path} has no array named '{name}'")
        return found[name]
    with _reading(path, "a .npy file"):
        return _as_stored_for(np.load(path, allow_pickle=False), of)
