"""The program that follows the model in each step: it chooses the tokens, and makes the next step's inputs."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opfuse import build as b
from opfuse.hf.pages import PAGE_SIZE
from opfuse.hf.settings import Choice
from opfuse.support.elements import Array
from opfuse.text.module import Module

_ROWS = '{opf.dims = ["batch"]}'
_STATE = 'tensor<?xi32> {opf.dims = ["batch"], opf.donate}'


def _column(x: SSAValue) -> SSAValue:
    return b.reshape(x, [-1, 1])


def _entry(table: SSAValue, columns: SSAValue) -> SSAValue:
    """Returns one entry of each row."""
    return b.reshape(b.take_along(table, _column(columns), axis=1), [-1])


def _body(logits: SSAValue, kv_lens: SSAValue, page_table: SSAValue, **given: Any) -> list[SSAValue]:
    scores, step = b.cast(logits, "f32"), b.sub(kv_lens, given["prompt_lens"])
    if "seen" in given:
        penalty = _column(given["penalty"])
        lowered = b.select(b.compare(scores, 0, predicate="lt"), b.mul(scores, penalty), b.div(scores, penalty))
        scores = b.select(b.compare(given["seen"], 0, predicate="ne"), lowered, scores)
    if "banned_steps" in given:
        scores = b.select(b.compare(_column(step), given["banned_steps"], predicate="lt"), -np.inf, scores)
    if "draws" in given:
        tokens = b.sample(scores, _entry(given["draws"], step), given["temperature"], given["top_k"], given["top_p"])
    else:
        tokens = b.reduce(scores, kind="argmax", axes=[1])
    lengths = b.add(kv_lens, 1)  # the rest follows from this, so that it is all one kernel
    positions = b.sub(lengths, 1)
    slots = b.add(b.mul(_entry(page_table, b.div(positions, PAGE_SIZE)), PAGE_SIZE), b.rem(positions, PAGE_SIZE))
    results = [tokens, positions, slots, lengths]
    if "seen" in given:
        batch, vocabulary = b.dim(logits, 0), b.dim(logits, 1)
        places = b.add(b.mul(b.iota([batch], axis=0), vocabulary), tokens)
        ones = b.broadcast(b.constant(1, "i8"), [batch])
        results.append(b.reshape(b.put(b.reshape(given["seen"], [-1]), places, ones, axis=0), [batch, vocabulary]))
    return results


def module_for(names: tuple[str, ...], vocabulary: int, element: str) -> Module:
    """Returns the program that takes those of the optional `arguments`. It updates the model's inputs in place."""
    by_row = '{opf.dims = ["batch", ""]}'
    optional = {
        "seen": f'tensor<?x{vocabulary}xi8> {{opf.dims = ["batch", ""], opf.donate}}',
        "banned_steps": f"tensor<{vocabulary}xi32>",
        "draws": f"tensor<?x?xf32> {by_row}",
        **dict.fromkeys(("prompt_lens", "top_k"), f"tensor<?xi32> {_ROWS}"),
        **dict.fromkeys(("penalty", "temperature", "top_p"), f"tensor<?xf32> {_ROWS}"),
    }
    return b.module(
        _body,
        logits=f"tensor<?x{vocabulary}x{element}> {by_row}",
        **dict.fromkeys(("tokens", "positions", "slots", "kv_lens"), _STATE),
        page_table=f"tensor<?x?xi32> {by_row}",
        **{name: optional[name] for name in names},
    )


def arguments(choice: Choice, prompt_lens: Array, vocabulary: int) -> dict[str, Array]:
    """Returns the arguments that express the choice, other than `draws`. The settings' values need no new program."""
    batch, found = len(prompt_lens), {"prompt_lens": prompt_lens}
    if choice.penalised:
        found |= {"seen": np.zeros((batch, vocabulary), np.int8), "penalty": np.full(batch, choice.penalty, np.float32)}
        for seen, prompt in zip(found["seen"], choice.penalised, strict=True):
            seen[prompt[(prompt >= 0) & (prompt < vocabulary)]] = 1
    for tokens, steps in sorted(choice.bans, key=lambda ban: ban[1]):
        if steps > 0:
            banned = found.setdefault("banned_steps", np.zeros(vocabulary, np.int32))
            banned[[token for token in tokens if 0 <= token < vocabulary]] = steps
    if choice.seed is not None:
        found["temperature"] = np.full(batch, choice.temperature, np.float32)
        found["top_k"] = np.full(batch, min(choice.top_k, vocabulary), np.int32)
        found["top_p"] = np.full(batch, choice.top_p, np.float32)
    return found
