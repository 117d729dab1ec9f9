"""Tools for those who write rules and passes: remarks, timings, and checks against the interpreter."""
