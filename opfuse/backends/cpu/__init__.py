"""The CPU back end, which runs the reference interpreter."""
