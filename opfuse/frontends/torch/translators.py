"""Imports each module that has translators, which enters them in the table."""

from opfuse.frontends.torch import (  # noqa: F401
    attention,
    convolutions,
    elementwise,
    grouped,
    indexing,
    layers,
    movement,
    norms,
    own_ops,
    pooling,
    quantised,
    scatters,
)
