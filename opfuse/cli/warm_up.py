"""Importing this does the work that every run of opfuse-reduce would otherwise repeat. Its fork server preloads it."""

from opfuse.cli import trials  # noqa: F401
from opfuse.passes.registry import built_in_rules

built_in_rules()
