"""Finds the variants that a function can need for any sizes, by planning calls with many sizes.

A family's `plan` is ordinary code, so its thresholds are not known here. Like a coverage-guided fuzzer, the search
varies the sizes that have led to a rare variant, and goes on until it has long found nothing new.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from random import Random

from opfuse.backends.base.plan import Variant
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.dialects.sizes import Size, Symbol
from opfuse.dialects.values import is_index, static_shape
from opfuse.reference.inputs import open_symbols, satisfy_all
from opfuse.runtime.signature import Signature
from opfuse.support.errors import OpfuseError

_MOST_ELEMENTS = 1 << 37  # no device holds a larger tensor
_SMALL = 300  # each size takes all values up to this
_PATIENCE = 400  # the fewest samples that may find nothing before the search ends
_MOST_SAMPLES = 20_000
_MOST_ALIKE = 4
_LARGEST_EXPONENTS = (4, 8, 12, 16, 22, 33)

Sizes = tuple[int, ...]  # one for each group of `?`s that must be equal


def find_variants(signature: Signature, plan: Callable[[Sequence[Layout | int]], Iterable[Variant]]) -> list[Variant]:
    """Returns the variants that `plan` gives for contiguous, aligned arguments."""
    space, pick = _SizeSpace(signature), Random(0)
    counts: Counter[Variant] = Counter()
    witnesses: dict[Variant, Sizes] = {}
    tried: set[Sizes] = set()

    def finds_new(sizes: Sizes) -> bool:
        if sizes in tried:
            return False
        tried.add(sizes)
        try:
            variants = set(plan(space.layouts(sizes)))
        except OpfuseError:  # a call with these sizes is refused too
            return False
        before = len(counts)
        counts.update(variants)
        witnesses.update(dict.fromkeys(variants, sizes))
        return len(counts) > before

    for sizes in space.small():
        finds_new(sizes)
    latest = 0
    for number in range(_MOST_SAMPLES if space.groups else 0):
        if number > 2 * latest + _PATIENCE * min(len(space.groups), 4):
            break
        if counts and pick.random() < 0.5:
            (rare,) = pick.choices(list(witnesses), [1 / counts[each] for each in witnesses])
            sizes = _near(witnesses[rare], pick)
        else:
            largest = pick.choice(_LARGEST_EXPONENTS)
            sizes = tuple(_any_size(pick, pick.choice((largest, largest, 4))) for _ in space.groups)
        if len(sizes) > 1 and pick.random() < 0.8:  # most kernels see one size, and their plans for it are cached
            sizes = tuple(map(_coarse, sizes))
        latest = number if finds_new(sizes) else latest
    return list(counts)


def _any_size(pick: Random, largest_exponent: int) -> int:
    return 0 if pick.random() < 0.01 else _rounded(2 ** pick.uniform(0, largest_exponent), pick)


def _rounded(size: float, pick: Random) -> int:
    """Rounds to a multiple of some power of two, since kernels depend on alignment as much as on size."""
    unit = 1 << pick.choice((0, 0, 0, 1, 2, 3, 4, 6, 8))
    return max(round(size / unit) * unit, 1) if size >= unit else max(int(size), 1)


def _coarse(size: int) -> int:
    """Keeps a size's first four bits, and whether it is odd."""
    dropped = max(size.bit_length() - 4, 0)
    return size >> dropped << dropped | size & 1


def _near(sizes: Sizes, pick: Random) -> Sizes:
    changed = list(sizes)
    for at in pick.choices(range(len(sizes)), k=pick.randint(1, len(sizes))):
        scaled = _rounded(sizes[at] * 2 ** pick.gauss(0, pick.choice((0.1, 1))), pick)
        changed[at] = _any_size(pick, pick.choice(_LARGEST_EXPONENTS)) if pick.random() < 0.3 else scaled
    return tuple(changed)


class _SizeSpace:
    """The sizes that a call can choose."""

    def __init__(self, signature: Signature) -> None:
        self._checks, self._parameters = signature.size_checks, signature.parameters[: len(signature.names)]
        self._fixed = signature.constant_symbols()
        groups = {Size.of(symbol): [symbol] for each in self._parameters for symbol in open_symbols(each)}
        for need in self._checks.requirements:
            left, right = groups.get(Size.of(need.left)), groups.get(Size.of(need.right))
            if need.relation == "equal to" and left and right and left is not right:
                right += left
                groups |= dict.fromkeys(map(Size.of, left), right)
        alike: dict[object, list[list[Symbol]]] = {}
        for group in {id(each): each for each in groups.values()}.values():
            alike.setdefault(tuple((symbol.value.type, symbol.axis) for symbol in group), []).append(group)
        self.groups: list[list[Symbol]] = []
        for own in alike.values():  # many alike belong to repeated layers, and one kernel sees few of them
            self.groups += [list(chain(*own[start::_MOST_ALIKE])) for start in range(min(len(own), _MOST_ALIKE))]

    def small(self) -> Iterator[Sizes]:
        return ((size,) * len(self.groups) for size in range(_SMALL + 1))

    def layouts(self, sizes: Sizes) -> list[Layout | int]:
        """Returns the arguments for these sizes, or for the nearest that meet the requirements, or raises an error."""
        chosen = {symbol: size for group, size in zip(self.groups, sizes, strict=True) for symbol in group}
        chosen |= self._fixed
        satisfy_all(self._checks.requirements, chosen, set(self._fixed))
        self._checks.check(chosen, _MOST_ELEMENTS)
        layouts: list[Layout | int] = []
        for each in self._parameters:
            shape = tuple(
                chosen[Symbol(each, at)] if size is None else size for at, size in enumerate(static_shape(each))
            )
            layouts.append(chosen[Symbol(each)] if is_index(each) else Layout(shape, contiguous_strides(shape)))
        return layouts
