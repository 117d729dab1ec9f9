"""What the planner knows of the device that it plans for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    target: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False  # whether f32 products may use tensor cores
    max_cluster: int = 16  # the most blocks in a cluster; a green context may allow fewer than its GPU
    shared_bytes: int = 227 << 10  # the most shared memory that one block may have
    has_fast_f64: bool = True  # whether f64 tensor cores match the f32 cores, as on an A100 or an H100
    has_static_sizes: bool = False  # whether the program has no other sizes than those of this call

    @property
    def is_hopper(self) -> bool:
        return self.target == "sm_90a"
