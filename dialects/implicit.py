"""Access to xDSL's `ImplicitBuilder`, which inserts every op that is created inside its `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.builder import Builder, _current_builder


@contextmanager
def outside_implicit_builder() -> Iterator[Builder | None]:
    """Suspends this thread's implicit builder, and yields it, or None. Ops created meanwhile belong to no block."""
    builder, _current_builder.builder = _current_builder.builder, None
    try:
        yield builder
    finally:
        _current_builder.builder = builder
