"""The decoding loop: a compiled model with its paged cache, which turns prompts into a stream of tokens."""

import logging
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from opfuse.dialects import kernel
from opfuse.frontends.torch.dump import dumping
from opfuse.frontends.torch.nodes import element_for
from opfuse.hf import next_token
from opfuse.hf.devices import Device
from opfuse.hf.pages import PAGE_SIZE
from opfuse.hf.settings import Choice
from opfuse.hf.tracing import INPUTS, Traced
from opfuse.program import Program, compile
from opfuse.support.elements import Array
from opfuse.support.errors import Diagnostic, OpfuseError

PREFILL_ROWS = 8192  # in one call, which bounds the memory for activations
_FIRST_STEPS = 256  # that the cache has room for at first. It doubles when it is full
_LEAST_PAGES = 16
_LOOKAHEAD = 2  # the steps that are queued behind the one whose tokens the host is waiting for
_KEPT_BATCH_SIZES = 8
_shown_warnings: dict[Any, Any] = {}
_log = logging.getLogger("opfuse")


def _rounded_up(size: int, bits: int) -> int:
    """Returns the least number from `size` up that has only so many significant bits. Each size has its own plan."""
    unit = 1 << max(size.bit_length() - bits, 0)
    return -(-size // unit) * unit


def _warn_of(remark: Diagnostic) -> None:
    file, line = (remark.place.file, remark.place.line) if remark.place else ("<model>", 0)
    warnings.warn_explicit(f"opfuse is slow here: {remark.message}", UserWarning, file, line, registry=_shown_warnings)


def _chunks(lengths: Array, limit: int) -> Iterator[Array]:
    """Yields how many tokens each prompt gives to each call. The last call has every prompt's last token."""
    left = lengths
    while left.sum() > max(limit, len(left)):
        ends = np.minimum(np.cumsum(left - 1), limit)
        yield (taken := np.diff(ends, prepend=0))
        left = left - taken
    yield left


@dataclass
class _Batch:
    """The arrays of the steps of one batch size. Graphs hold their addresses, so later calls write into them."""

    arrays: dict[tuple[str, tuple[int, ...]], Any] = field(default_factory=dict)  # by name and shape
    steps: dict[tuple[Any, ...], Callable[[], object]] = field(default_factory=dict)


class Decoder:
    """A traced model, compiled for a device. It serves one call of `tokens` at a time."""

    def __init__(self, traced: Traced, device: Device, freeze: bool, **options: Any) -> None:
        self.device, self.limits, self._traced = device, traced.limits, traced
        self._record_sizes = dumping(traced.module)
        pairs = traced.limits.frequencies
        self._frequencies = {name: pairs[id(each)] for name, each in traced.weights.items() if id(each) in pairs}
        with device.current():
            self._weights = {name: device.upload(each) for name, each in traced.weights.items()}
            frozen = [name for name in self._weights if freeze and name not in self._frequencies]
            constants = {name: self._weights.pop(name) for name in frozen}
            self.program = compile(traced.module, target=device.target, constants=constants, **options)
        self.program._slow_path_listeners.append(_warn_of)
        if _log.isEnabledFor(logging.INFO):
            kinds = Counter(op.name for op in self.program.module.walk() if isinstance(op, kernel.KernelOp))
            _log.info("compiled for %s: %s", self.program.target, ", ".join(f"{n} {name}" for name, n in kinds.items()))
        self._pools: list[Any] = [None] * len(traced.pools)
        self._page_count = 0
        self._batch: Any = lru_cache(_KEPT_BATCH_SIZES)(lambda size: _Batch())

    def _bound(self, inputs: Mapping[str, Any]) -> Callable[[], Any]:
        """Returns a call of the model on these inputs, whose last result is the logits."""
        arguments = (*(inputs[name] for name in INPUTS), *self._pools, *self._weights.values())
        self._record_sizes(arguments)
        return partial(self.program, *arguments)

    def _reserve(self, table: Array, lengths: Array) -> Array:
        """Returns the page table, widened and with new pages so that it has room for those lengths. -1 is no page."""
        needed = -(-lengths // PAGE_SIZE)
        wider = np.full((len(table), _rounded_up(int(needed.max()), 1)), -1, np.int32)
        wider[:, : table.shape[1]] = table
        is_new, first = (wider < 0) & (np.arange(wider.shape[1]) < needed[:, None]), int(wider.max()) + 1
        wider[is_new] = np.arange(first, first + is_new.sum())
        if (count := int(needed.sum())) > self._page_count:
            self._batch.cache_clear()  # the graphs hold the old pools' addresses
            count, self._page_count = max(_rounded_up(count, 3), _LEAST_PAGES), 0
            for number, (shape, dtype) in enumerate(self._traced.pools.values()):
                kept = self._pools[number] if first else None
                self._pools[number] = None
                self._pools[number] = self.device.enlarged(kept, (count, *shape), dtype)
            self._page_count = count
        return wider

    def _prefill(self, prompts: Sequence[Array], table: Array, on_device: Any, limit: int) -> Any:
        """Puts the prompts into the cache, and returns the logits that follow each."""
        done = np.zeros(len(prompts), np.int64)
        for taken in _chunks(np.array(list(map(len, prompts))), limit):
            sequence, starts = np.repeat(np.arange(len(prompts)), taken), np.cumsum([0, *taken])
            positions = np.arange(starts[-1]) - starts[sequence] + done[sequence]
            tokens = np.concatenate([each[at : at + n] for each, at, n in zip(prompts, done, taken, strict=True)])
            slots = table[sequence, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            spare = np.zeros(_rounded_up(-(-len(tokens) // 16), 4) * 16 - len(tokens), np.int32)
            done = done + taken
            inputs = {
                "tokens": np.append(tokens, spare),
                "positions": np.append(positions, spare),
                "slots": np.append(slots, spare - 1),
                "q_starts": starts,
                "kv_lens": done,
                "last_rows": starts[1:] - 1,
            }
            uploaded = {name: self.device.upload(each.astype(np.int32)) for name, each in inputs.items()}
            logits = self._bound(uploaded | {"page_table": on_device})()[-1]
        return logits

    def _write(self, size: int, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the batch size's own arrays, with new contents."""
        arrays = self._batch(size).arrays
        for name, each in contents.items():
            key = (name, tuple(each.shape))
            arrays[key] = self.device.upload(each, arrays.get(key))
        return {name: arrays[name, tuple(each.shape)] for name, each in contents.items()}

    def _rehearsals(self, choose: Program, contents: Mapping[str, Array]) -> list[Callable[[], object]]:
        """Returns calls of a step's two programs that change nothing, but build the kernels that the step needs."""
        size = len(contents["slots"])
        idle = {name: self.device.upload(each) for name, each in contents.items()}
        logits = self.device.enlarged(None, (size, self._traced.vocabulary), self._traced.dtype)
        no_slots = self.device.upload(np.full(size, -1, np.int32))
        return [self._bound(idle | {"slots": no_slots}), partial(_choose, choose, logits, idle)]

    def _steps(self, prompts: Sequence[Array], choice: Choice, count: int, chunk: int) -> Iterator[Any]:
        """Queues one more step each time, and yields the array that will hold its tokens."""
        size, lengths = len(prompts), np.array(list(map(len, prompts)), np.int32)
        table, random = np.empty((size, 0), np.int32), np.random.default_rng(choice.seed)
        contents = next_token.arguments(choice, lengths, self._traced.vocabulary)
        names = (*contents, *["draws"] * (choice.seed is not None))
        choose = _chooser(names, self._traced.vocabulary, self._traced.dtype, self.device.target, self.device.place)
        contents |= dict.fromkeys(("tokens", "positions", "slots"), np.zeros_like(lengths)) | {"kv_lens": lengths}
        contents |= {"q_starts": np.arange(size + 1, dtype=np.int32), "last_rows": np.arange(size, dtype=np.int32)}
        done, longest, state = 0, int(lengths.max()), dict[str, Any]()
        while done < count:  # once for each width of the page table
            end = min(count, _rounded_up(max(longest + min(count, done + _FIRST_STEPS), PAGE_SIZE), 1) - longest)
            table = self._reserve(table, lengths + end)
            contents["page_table"] = np.maximum(table, 0)
            if choice.seed is not None:
                contents["draws"] = np.zeros((size, table.shape[1] * PAGE_SIZE), np.float32)
                contents["draws"][:, done:end] = random.random((end - done, size), np.float32).T
            state = self._write(size, state | contents)
            steps, key = self._batch(size).steps, (table.shape, names)
            if not done:
                is_new = self.device.has_graphs and key not in steps and count > 1
                with self.device.meanwhile(self._rehearsals(choose, contents) if is_new else []):
                    logits = self._prefill(prompts, table, state["page_table"], chunk)
                _choose(choose, logits, state)
                yield state["tokens"]
            step: Callable[[], object] = partial(_step, self._bound(state), choose, state)
            if self.device.has_graphs and end > 1:
                step = steps.setdefault(key, self.device.repeatable(step))
            for _ in range(max(done, 1), end):
                step()
                yield state["tokens"]
            done, contents = end, {}

    def _fetched(self, steps: Iterator[Any]) -> Generator[Array]:
        """Yields each step's tokens, while the device works on the steps after it."""
        arriving: deque[Callable[[], Array]] = deque()
        try:
            for number, tokens in enumerate(steps):
                arriving.append(self.device.fetch(tokens))
                if len(arriving) > _LOOKAHEAD * self.device.has_graphs or not number:
                    yield arriving.popleft()()
            while arriving:
                yield arriving.popleft()()
        finally:
            for wait in arriving:  # the next call may be on another stream
                wait()

    def tokens(self, prompts: Sequence[Array], choice: Choice, count: int, chunk: int) -> Generator[Array]:
        """Yields the next token of every sequence, `count` times. `chunk` limits the rows of a call in prefill."""
        limits, longest, embeddings = self.limits, max(map(len, prompts)), self._traced.embeddings
        for token in (each for prompt in prompts for each in (prompt.min(), prompt.max())):
            if not 0 <= token < embeddings:
                raise OpfuseError(f"expected each token of a prompt to be from 0 to {embeddings - 1}, got {token}")
        if longest > limits.tokens:
            raise OpfuseError(f"opfuse.hf.generate cannot take this model past {limits.tokens} tokens: {limits.reason}")
        is_long = longest > limits.short_tokens
        for name, pair in self._frequencies.items():
            self._weights[name] = self.device.upload(pair[is_long], self._weights[name])
        possible = min(count, (limits.tokens if is_long else min(limits.tokens, limits.short_tokens)) + 1 - longest)
        made = []
        with closing(self._fetched(self._steps(prompts, choice, possible, chunk))) as steps:
            for tokens in steps:
                made.append(tokens)
                yield tokens
        if possible < count:  # as Phi-3 does, start again with the other frequencies
            new = np.column_stack(made)
            prompts = [np.append(prompt, row) for prompt, row in zip(prompts, new, strict=True)]
            yield from self.tokens(prompts, choice.after(new), count - possible, chunk)


@lru_cache(maxsize=64)
def _chooser(names: tuple[str, ...], vocabulary: int, dtype: torch.dtype, target: str, place: torch.device) -> Program:
    """Returns the program that chooses tokens, on the current device, which is `place`."""
    return compile(next_token.module_for(names, vocabulary, element_for(dtype).name), target=target)


def _step(model: Callable[[], Any], choose: Program, state: Mapping[str, Any]) -> None:
    _choose(choose, model()[-1], state)


def _choose(program: Program, logits: Any, state: Mapping[str, Any]) -> None:
    program(logits, **{name: each for name, each in state.items() if name not in ("q_starts", "last_rows")})
