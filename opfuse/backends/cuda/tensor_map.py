"""The description of a TMA tensor map in a plan. The driver encodes it once the address is known."""

from dataclasses import dataclass, replace

from opfuse.backends.base.views import View

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor for a view of rank 4. `box` runs from the outermost axis in, as the view does."""

    view: View
    box: tuple[int, ...]
    tf32: bool = False
    swizzle: int = 128  # bytes, or 16 for none
    is_im2col: bool = False  # the box is a run of rows that may go on into the next matrices

    @property
    def buffer(self) -> int:
        return self.view.buffer

    def in_buffer(self, number: int) -> "TensorMap":
        return replace(self, view=self.view.in_buffer(number))

    @staticmethod
    def can_address(view: View) -> bool:
        outer = zip(view.shape[:-1], view.strides, strict=False)
        fits = all(size == 1 or 0 < view.element.bytes_for(stride) < 2**40 for size, stride in outer)
        return fits and view.has_aligned_rows() and max(view.shape) < 2**31 - 2**10
