"""Routes scans, sorts and sampling to their kernels."""
