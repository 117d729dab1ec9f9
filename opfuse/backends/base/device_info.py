"""What the planner knows of the device that it plans for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    target: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False  # whether f32 products may use tensor cores
    max_cluster: int = 16  # the most blocks in a cluster; a green context may allow fewer than its GPU

    @property
    def is_hopper(self) -> bool:
        return self.target == "sm_90a"
