import torch


@torch.library.custom_op("ssm::recurrence", mutates_args=())
def recurrence(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    h = torch.zeros_like(b[..., 0, :])
    return torch.stack([h := a[..., t, :] * h + b[..., t, :] for t in range(b.shape[-2])], -2)


recurrence.register_fake(lambda a, b: b.new_empty(b.shape))


def layer(a, b, gate):
    return recurrence(a, b) * torch.nn.functional.silu(gate)


inputs = torch.rand(3, 2, 100, 48, device="cuda" if torch.cuda.is_available() else "cpu").unbind()
compiled = torch.compile(layer, backend="opfuse", options={"strict": True, "remarks": print})
torch.testing.assert_close(compiled(*inputs), layer(*inputs))
