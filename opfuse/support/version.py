"""The version of opfuse. IR in the `launch` dialect records it."""

VERSION = "0.1.0"
