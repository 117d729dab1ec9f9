"""Decodes the contents of `dense<...>` literals into bytes.

xDSL's own decoder makes several objects per token, which is slow for weights, and reads hexadecimal floats as integers.
"""

import math
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType, Signedness, i1, i64

# From the `<` to the `>`. A comment inside may contain either.
DENSE_LITERAL = re.compile(r'<((?:[^<>"/{}]++|//.*+|"[^"\n]*+")*+)>')

_COMMENT = re.compile(r"//.*")
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
_INTEGER = re.compile(r"-?(0x[0-9a-fA-F]+|[0-9]+)")
_ONLY_DECIMALS = re.compile(r"[-+0-9.eE,\s]*+", re.ASCII)
_MISPLACED = re.compile(r"(?P<comma>[^\s,\[]\s*+\[|\]\s*+[^\s,\]])|[\[,]\s*+,|,\s*+\]")
_OUTLINE = bytes(byte if byte in b"[]," else ord("x") for byte in range(256))
_BATCH = re.compile(r"(?s:.{1,65536})[^,]*+")  # about 64 KiB of whole elements, decoded together

Scalar = AnyFloat | IntegerType | IndexType


class LiteralError(Exception):
    """An error in a literal, at an offset into its text."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.offset = offset


def decode(text: str, shape: Sequence[int], of: Scalar) -> bytes:
    """Returns the bytes of all the elements, or of one element if the literal is a splat.

    `text` is what stands between the angle brackets.
    """
    text = _COMMENT.sub(lambda comment: " " * len(comment[0]), text)  # spaces, so that offsets stay right
    stripped, count = text.strip(), math.prod(shape)
    if stripped.startswith('"'):
        return _decode_hex_string(stripped, count, of)
    if not stripped and count:
        raise LiteralError(f"expected {count:,} elements or one to repeat, got none")
    if is_list(text):
        _check_shape(text, shape)
    elif "," in text or "[" in text or "]" in text:
        raise LiteralError("expected one number, or a list in square brackets")
    elements = text.replace("[", " ").replace("]", " ")
    if count == 0 and not elements.replace(",", " ").strip():
        return b""
    data, start = bytearray(), 0
    while batch := _BATCH.match(elements, start):
        data += _decode_batch(batch[0], start, of)
        start = batch.end() + 1
    if is_list(text) and len(data) != count * of.compile_time_size:  # brackets and commas do not tell [] from [1]
        raise LiteralError(f"shape mismatch in dense literal: expected {count:,} elements")
    return bytes(data)


def is_list(text: str) -> bool:
    """Returns whether the literal lists its elements, as opposed to being a splat or a hexadecimal string."""
    return re.match(r"(?:\s++|//.*+)*+\[", text) is not None


def _check_shape(text: str, shape: Sequence[int]) -> None:
    """Raises unless the list's brackets and commas are those of the shape."""
    outline = text.encode("ascii", "replace").translate(_OUTLINE, b" \t\n\r\v\f")
    if any(pair in outline for pair in (b"x[", b"]x", b"][", b"[,", b",,", b",]")):  # far quicker than the search
        mistake = _MISPLACED.search(text)
        raise LiteralError(
            "expected a comma" if mistake and mistake["comma"] else "expected a number",
            mistake.end() - 1 if mistake else 0,
        )
    found = outline.translate(None, b"x")
    expected = b""
    for size in reversed(shape):
        too_long = size * (len(expected) + 1) > len(found)
        expected = found + b"!" if too_long else b"[" + ((expected + b",") * size)[:-1] + b"]"
    if found != expected:
        rank, count = len(found) - len(found.lstrip(b"[")), found.count(b",") + 1
        given = f"{count:,} element{'s' * (count > 1)} in lists of depth {rank}"
        raise LiteralError(f"shape mismatch in dense literal: expected the type's shape {list(shape)}, got {given}")


def _decode_hex_string(text: str, count: int, of: Scalar) -> bytes:
    try:
        if not (text.startswith('"0x') and text.endswith('"')):
            raise ValueError
        data = bytes.fromhex(text[3:-1])
    except ValueError:
        raise LiteralError('expected a string of "0x" and then pairs of hexadecimal digits') from None
    size = of.compile_time_size
    if of == i1:  # MLIR now writes a byte for each element, and used to pack eight into a byte, lowest bit first
        raw = np.frombuffer(data, np.uint8)
        if len(data) == (count + 7) // 8 and count > 1:
            return np.unpackbits(raw, count=count, bitorder="little").tobytes()
        if len(data) == count or data in (b"\x00", b"\x01", b"\xff"):
            return raw.astype(bool).tobytes()
    elif len(data) in (size, count * size):
        return data
    raise LiteralError(f"shape mismatch in dense literal: expected {count * size:,} bytes, got {len(data):,}")


def _decode_batch(text: str, offset: int, of: Scalar) -> bytes:
    """Returns the bytes of comma-separated elements. `offset` is the text's position in the literal, for errors."""
    elements, data = text.split(","), bytearray()
    if isinstance(of, AnyFloat) and _ONLY_DECIMALS.fullmatch(text):
        with suppress(ValueError, OverflowError):  # the slower loop below locates the error
            return of.pack(list(map(float, elements)))
    encode = _float_encoder(of) if isinstance(of, AnyFloat) else _integer_encoder(of)
    for element in elements:
        word = element.strip()
        try:
            data += encode(f"-{word[1:].lstrip()}" if word[:1] == "-" else word)
        except (LiteralError, OverflowError, ValueError, struct.error) as error:
            message = str(error) if isinstance(error, LiteralError) else f"{word:.80} does not fit in {of}"
            raise LiteralError(message, offset + len(element) - len(element.lstrip())) from None
        offset += len(element) + 1
    return bytes(data)


def _float_encoder(of: AnyFloat) -> Callable[[str], bytes]:
    size = of.compile_time_size

    def encode(word: str) -> bytes:
        if _DECIMAL.fullmatch(word):
            return of.pack([float(word)])
        if word[:2] == "0x" and _INTEGER.fullmatch(word):  # the number's bits, as MLIR writes infinity and NaN
            return int(word, 16).to_bytes(size, "little")
        if word in ("true", "false"):
            return of.pack([float(word == "true")])
        hint = "; write infinity and NaN as their bits, such as 0x7F800000 and 0x7FC00000 in f32"
        raise LiteralError(f"expected a number, got {word!r:.80}{hint * bool(re.search('inf|nan|0x', word.lower()))}")

    return encode


def _integer_encoder(of: IntegerType | IndexType) -> Callable[[str], bytes]:
    stored = i64 if isinstance(of, IndexType) else of
    (low, high), size = stored.value_range(), stored.compile_time_size
    is_bool, is_signless = stored.width.data == 1, stored.signedness.data is Signedness.SIGNLESS

    def encode(word: str) -> bytes:
        if is_bool and word in ("true", "false"):
            return bytes([word == "true"])
        if not _INTEGER.fullmatch(word):
            raise LiteralError(f"expected an integer for {of}, got {word!r:.80}")
        value = int(word, 16 if "x" in word else 10)
        if not low <= value < high:
            raise OverflowError
        if is_signless and 2 * value >= high:  # as in MLIR, 255 : i8 is -1
            value -= high
        return bytes([value & 1]) if is_bool else value.to_bytes(size, "little", signed=value < 0)

    return encode
