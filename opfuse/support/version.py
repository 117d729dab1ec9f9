"""The version of opfuse, which stamps the launch level."""

VERSION = "0.1.0"
