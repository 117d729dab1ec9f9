"""The pass that makes kernels of the ops that plug-ins define."""
