"""Finds what one of transformers' mask functions computes, by calling it on symbols. Dynamo can trace this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

MaskFunction = Callable[..., Any]  # of the batch, head, query and key


class _Term:
    """An expression, as text in which each `#` stands for the next of `leaves`. A conjunction also lists its parts."""

    device = None

    def __init__(self, text: str, leaves: tuple[Any, ...] = (), parts: "tuple[_Term, ...] | None" = None) -> None:
        self.text, self.leaves, self._parts = text, leaves, parts

    def parts(self) -> "tuple[_Term, ...]":
        return (self,) if self._parts is None else self._parts

    def _with(self, operator: str, other: Any) -> "_Term":
        other = other if isinstance(other, _Term) else _Term("#", (other,))
        return _Term(f"({self.text}{operator}{other.text})", self.leaves + other.leaves)

    def _unknown(self, *_: Any, **__: Any) -> "_Term":
        return _Term("?")

    def __and__(self, other: Any) -> "_Term":
        return _Term("?", (), self.parts() + other.parts()) if isinstance(other, _Term) else _Term("?")

    def __le__(self, other: Any) -> "_Term":
        return self._with("<=", other)

    def __ge__(self, other: Any) -> "_Term":
        return self._with(">=", other)

    def __gt__(self, other: Any) -> "_Term":
        return self._with(">", other)

    def __eq__(self, other: Any) -> "_Term":  # type: ignore[override]
        return self._with("==", other)

    def __sub__(self, other: Any) -> "_Term":
        return self._with("-", other)

    __or__ = __add__ = __floordiv__ = __lt__ = __abs__ = new_zeros = _unknown

    def new_ones(self, *_: Any, **__: Any) -> "_Term":
        return _Term("?", (), ())

    def to(self, *_: Any) -> "_Term":
        return self


class _Lookups(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Makes a term of a tensor that terms index."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(each, _Term) for each in indices):
                return _Term("#[" + ",".join([each.text for each in indices]) + "]", (args[0],))
        return function(*args, **kwargs or {})


@dataclass
class Terms:
    """What a mask function demands, as far as the attention ops' attributes can say it."""

    causal: bool = False
    window: int | None = None
    segments: Tensor | None = None  # the `[B, S]` ids of a packed batch's sequences
    is_whole: bool = True  # whether it demands nothing else


def terms_of(function: MaskFunction) -> Terms:
    """Returns the terms of a function that is made of transformers' own parts."""
    try:
        with _Lookups():
            terms, parts = Terms(), function(_Term("b"), _Term("h"), _Term("q"), _Term("k")).parts()
    except (TypeError, AttributeError):  # it does something that no term does
        return Terms(is_whole=False)
    for part in parts:
        if part.text == "(#[b,q]==#[b,k])" and terms.segments is None:
            terms.segments = part.leaves[0]
        # A packed batch's other terms may read position_ids, which differ within a sequence as the indices do.
        elif part.text in ("(k<=q)", "(#[b,k]<=#[b,q])"):
            terms.causal = True
        elif part.text in ("(k>(q-#))", "(#[b,k]>(#[b,q]-#))") and terms.window is None:
            terms.window = part.leaves[-1]
        elif part.text not in ("(q>=#)", "(#[b,q]>=#)") or part.leaves[-1] != 0:
            terms.is_whole = False
    return terms
