from collections import Counter
from importlib.metadata import entry_points

import pytest

from opfuse import Program
from opfuse.dialects import kernel
from tests.targets import skip_unless_available


class Compiler:
    """torch.compile with the opfuse back end, on one device. It keeps the programs that really ran."""

    def __init__(self, torch, device):
        self.torch, self.device, self.calls = torch, device, []

    def __call__(self, function, dynamic=None, **options):
        return self.torch.compile(function, backend="opfuse", dynamic=dynamic, options={"strict": True} | options)

    @property
    def programs(self):
        return list(dict.fromkeys(self.calls))

    def kernels(self):
        ops = self.calls[-1].module.walk()
        return Counter(op.name.removeprefix("kernel.") for op in ops if isinstance(op, kernel.KernelOp))


@pytest.fixture(params=["cpu", "cuda"])
def compiler(request, monkeypatch):
    torch = pytest.importorskip("torch")
    skip_unless_available(request.param)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    if "opfuse" not in entry_points(group="torch_dynamo_backends").names:
        pytest.skip("needs opfuse to be installed, for its entry point")
    made, call = Compiler(torch, request.param), Program.__call__
    monkeypatch.setattr(
        Program, "__call__", lambda self, *given, **named: made.calls.append(self) or call(self, *given, **named)
    )
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made
