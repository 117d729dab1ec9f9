import numpy as np

from opfuse import extend

extend.add_op(
    "my.center(x: float[..., n], scale: float = 1) -> (float[..., n], float[...])",
    numpy=lambda x, scale: (scale * (x - x.mean(-1, keepdims=True)), x.mean(-1)),
    epilogue=True,
)
extend.add_op("my.reverse(x: any[n]) -> any[n]", numpy=np.flip)
