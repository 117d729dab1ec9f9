"""What the host knows of a GEMM kernel's scheduler, main loop or epilogue."""

from dataclasses import dataclass

from opfuse.backends.cuda.params import Struct


@dataclass(frozen=True)
class Component:
    instance: str  # its C++ type
    params: Struct
    shared_bytes: int = 0  # without barriers, for which the kernel keeps room
    source: str = ""  # C++ that `instance` needs and the headers lack
    header: str = ""  # to compile in place of the kernel's own, which it includes
