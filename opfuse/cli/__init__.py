"""The commands: opfuse-opt and opfuse-run."""
