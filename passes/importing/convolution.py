"""Writes a convolution as a stencil or as a matrix product, for the importers. opf has no general convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from opfuse.dialects.opf.windows import Window
from opfuse.dialects.sizes import Dim, Shape, count
from opfuse.dialects.values import element, rank, static_shape
from opfuse.passes.importing.builder import Builder, Unsupported
from opfuse.support.elements import Kind

_FEWEST_PIXELS = 32  # for a product of each image's own; with fewer, transposing the images costs less


@dataclass(frozen=True)
class Convolution:
    """A convolution of x, which is [N, C, ...] or, if `is_channels_last`, [N, ..., C]."""

    ops: Builder
    x: SSAValue
    is_channels_last: bool
    weight: SSAValue  # [outputs, inputs of a group, *window]
    windows: Sequence[Window]  # on the axes of [N, C, ...]
    groups: Dim
    inputs: Dim  # x's channels
    shape: Shape  # of the result, as [N, outputs, ...]

    def build(self) -> tuple[SSAValue, bool]:
        """Inserts the ops. Returns the result, and whether its channels are last."""
        if element(self.x).kind is not Kind.FLOAT:
            raise Unsupported("it is of integers")
        if static_shape(self.weight)[1] == 1 and (self.groups != 1 or self.shape[1] == 1):
            return self._depthwise(), self.is_channels_last
        has_padding = any(each.before or each.after for each in self.windows)
        are_apart = all(each.size == 1 or (each.size, 1) == (each.stride, each.dilation) for each in self.windows)
        if self.groups != 1 or has_padding or not are_apart:
            raise Unsupported("it is not depthwise, 1 x 1 or a patch embedding")
        is_pointwise = all(each.size == 1 for each in self.windows)
        has_few_pixels = isinstance(pixels := count(self.shape[2:]), int) and pixels < _FEWEST_PIXELS
        if is_pointwise and not self.is_channels_last and not has_few_pixels:
            return self._weight_times_pixels(), False
        return self._patches_times_weight(), True

    def _windows_of_x(self) -> list[Window]:
        return [replace(each, axis=each.axis - self.is_channels_last) for each in self.windows]

    def _depthwise(self) -> SSAValue:
        ops, x, outputs = self.ops, self.x, self.shape[1]
        channels = rank(x) - 1 if self.is_channels_last else 1
        if outputs != self.inputs:  # several outputs read each channel
            x = ops("take", x, ops("div", ops.iota([outputs]), outputs // self.inputs), axis=channels)
        return ops.reduce_window("sum", self._windows_of_x(), x, ops.moved(self.weight, 0, channels))

    def _covered(self) -> SSAValue:
        """Returns the elements of x that lie in a window. The windows do not overlap, so that is a view."""
        ops, x = self.ops, self.x
        for window, places in zip(self._windows_of_x(), self.shape[2:], strict=True):
            if window.size == 1 and window.stride > 1:
                x = ops("slice", x, axis=window.axis, step=window.stride)
            elif window.size > 1 and places * window.size != static_shape(x)[window.axis]:
                stop = places * window.size
                bounds = [] if isinstance(stop, int) else [ops.index(0), ops.index(stop)]
                x = ops("slice", x, *bounds, axis=window.axis, stop=None if bounds else stop)
        return x

    def _weight_times_pixels(self) -> SSAValue:
        ops, (batch, outputs, *places) = self.ops, self.shape
        pixels = ops.reshape(self._covered(), [batch, self.inputs, count(tuple(places))])
        return ops.reshape(ops("matmul", ops.reshape(self.weight, [outputs, self.inputs]), pixels), self.shape)

    def _patches_times_weight(self) -> SSAValue:
        """A patch's elements keep the order that they have in memory, and the weights follow it."""
        ops, x, weight, (batch, outputs, *places) = self.ops, self._covered(), self.weight, self.shape
        window = [each.size for each in self.windows]
        if max(window) > 1 or not self.is_channels_last:
            split = [size for pair in zip(places, window, strict=True) for size in pair]
            if self.is_channels_last:
                x, weight = ops.reshape(x, [batch, *split, self.inputs]), ops.moved(weight, 1, -1)
                x = ops.transposed(x, [0, *range(1, rank(x) - 1, 2), *range(2, rank(x), 2), rank(x) - 1])
            else:
                x = ops.reshape(x, [batch, self.inputs, *split])
                x = ops.transposed(x, [0, *range(2, rank(x), 2), *range(1, rank(x), 2)])
        depth = count((self.inputs, *window))
        weight = ops.transposed(ops.reshape(weight, [outputs, depth]), [1, 0])
        if self.is_channels_last and max(window) == 1 and any(each.stride > 1 for each in self.windows):
            return ops("matmul", x, weight)  # merging the axes of the pixels would copy them
        product = ops("matmul", ops.reshape(x, [count((batch, *places)), depth]), weight)
        return ops.reshape(product, [batch, *places, outputs])
