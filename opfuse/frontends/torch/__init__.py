"""The torch.compile back end, and from_torch."""
