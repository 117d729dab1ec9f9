"""A program's constants on a WebGPU device."""

from collections.abc import Hashable, Sequence

from opfuse.backends.base.backend import EntryPoint
from opfuse.backends.base.plan import Launch, Plan
from opfuse.backends.base.preparation import prepare
from opfuse.backends.webgpu.driver.arrays import to_bytes
from opfuse.backends.webgpu.driver.device import Device
from opfuse.backends.webgpu.driver.memory import Allocation


class Constants:
    """Holds the constant arguments, the literals, and what plans derive from either, for all of a program's plans."""

    def __init__(self, entry: EntryPoint, device: Device) -> None:
        numbered = enumerate(entry.constants, len(entry.function.args) - len(entry.constants))
        self._arguments = {number: each.array._allocation for number, each in numbered if not isinstance(each, int)}
        self.layouts = [each if isinstance(each, int) else each.array._layout for each in entry.constants]
        self._device = device
        self._literals: dict[bytes, Allocation] = {}
        self._derived: dict[Hashable, Sequence[Allocation]] = {}

    def memory(self, plan: Plan) -> dict[int, Allocation]:
        """Returns the memory of each of the plan's constant buffers, filled. The device must be in use."""
        device, memory = self._device, dict(self._arguments)
        for number, buffer in enumerate(plan.buffers):
            if buffer is not None and buffer.contents is not None:
                if (key := buffer.contents.tobytes()) not in self._literals:
                    self._literals[key] = device.pool.take(len(key))
                    device.write(self._literals[key].buffer, to_bytes(buffer.contents.flatten())[0])
                memory[number] = self._literals[key]

        def run(launches: Sequence[Launch]) -> None:
            encoder = device.handle.create_command_encoder()
            compute_pass = encoder.begin_compute_pass()
            for config, buffers in launches:
                device.dispatch(config).encode(compute_pass, [memory[number].buffer for number in buffers])
            compute_pass.end()
            device.submit(encoder, [])

        prepare(plan, memory, self._derived, device.pool.take, run)
        return memory
