"""Imports each module that has translators, which enters them in the table."""

from opfuse.frontends.torch import attention, elementwise, indexing, layers, movement, norms  # noqa: F401
