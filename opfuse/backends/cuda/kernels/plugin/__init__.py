"""The kernels that plug-ins bring."""
