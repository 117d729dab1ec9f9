"""Generates the non-finite, huge and tiny inputs on which the checks run a rewritten program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from random import Random

import numpy as np

from opfuse.support.elements import F16, Array, Element, element_of

Arguments = Sequence[Array | int]


@dataclass(frozen=True)
class Inputs:
    """The arguments of one run."""

    arguments: Arguments
    description: str = ""  # how they differ from the ordinary ones, such as "inf at %x[0, 2]"


def float_limits(of: Element) -> tuple[float, float]:
    """Returns a number near the type's largest, and one near its smallest normal number.

    f64 gets those of f32, so that the f64 reference has room to compute with them.
    """
    return (60000.0, 2.0**-14) if of is F16 else (3e38, 2.0**-126)


def special_values(of: Element) -> list[float]:
    """Returns the numbers of a float type that a rewrite is most likely to get wrong."""
    largest, smallest = float_limits(of)
    return [np.nan, np.inf, -np.inf, -0.0, largest, -largest, smallest, 0.0]


def extreme_inputs(ordinary: Arguments, varied: Mapping[int, str], seed: int) -> Iterator[Inputs]:
    """Yields variations of the `ordinary` arguments without end. `varied` names the float ones to change, by position.

    Three kinds take turns: a special value at one place of one argument, so that a NaN does not swamp the results;
    arguments scaled far up and down; and special values that meet at the same place of all arguments.
    """
    random = Random(seed)
    arrays = {position: array for position in varied if (array := np.asarray(ordinary[position])).size}
    if not arrays:
        return
    singles = list(product(arrays, range(len(special_values(F16)))))
    scalings = _scalings(len(arrays), random)

    def inputs(changes: Mapping[int, tuple[Array, str]]) -> Inputs:
        arguments = [changes[at][0] if at in changes else each for at, each in enumerate(ordinary)]
        return Inputs(arguments, ", ".join(text for _, text in changes.values()))

    while True:
        for turn, (at, kind) in enumerate(random.sample(singles, len(singles))):
            yield inputs({at: _with_special(arrays[at], varied[at], kind, random.randrange(arrays[at].size))})
            if turn % 2 == 0:
                powers = zip(arrays, next(scalings), strict=True)
                yield inputs({at: _scaled(arrays[at], varied[at], power) for at, power in powers if power})
            elif turn % 4 == 1:
                kinds = random.choice(((3, 7), (1, 2), (4, 5), (1, 3, 7)))  # zeros, infinities, huge, inf times 0
                yield inputs({at: _with_special(arrays[at], varied[at], random.choice(kinds), 0) for at in arrays})


def _scalings(arguments: int, random: Random) -> Iterator[list[int]]:
    """Yields ways to scale each argument up (1), down (-1) or not at all (0), without end.

    First, two arguments go one way and the others the opposite way. A rewrite that multiplies those two then leaves
    the range, while the original may stay inside it. Then the same with one argument, and then any way.
    """
    for size, sign in product((2, 1), (1, -1)):
        groups = list(combinations(range(arguments), size))
        for group in random.sample(groups, len(groups)):
            yield [sign if at in group else -sign for at in range(arguments)]
    while True:
        yield random.choices((1, -1, 0), k=arguments)


def _with_special(array: Array, name: str, kind: int, flat_index: int) -> tuple[Array, str]:
    number, changed = special_values(element_of(array))[kind], array.copy()
    changed.flat[flat_index] = number
    index = [int(each) for each in np.unravel_index(flat_index, array.shape)]
    return changed, f"{number:g} at %{name}{index or ''}"


def _scaled(array: Array, name: str, power: int) -> tuple[Array, str]:
    """Scales by a factor that the type can hold, though it cannot hold the factor's square."""
    factor = (1e3 if element_of(array) is F16 else 1e25) ** power
    return np.asarray(array.astype(np.float64) * factor).astype(array.dtype), f"%{name} scaled by {factor:g}"
