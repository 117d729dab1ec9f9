// A causal depthwise convolution with its activation, whose rows are then summed by segment.
// kernels: stencil scatter_reduce
!rows = tensor<70x16xbf16>
!sums = tensor<8x16xbf16>
func.func @main(%x: !rows, %taps: tensor<4x16xbf16>, %segments: tensor<70x1xi32>, %sums: !sums) -> !sums {
  %0 = opf.reduce_window %x, %taps {kind = "sum", axes = [0], window = [4], padding = [3, 0]} : (!rows, tensor<4x16xbf16>) -> !rows
  %1 = opf.silu %0 : (!rows) -> !rows
  %2 = opf.scatter_reduce %sums, %segments, %1 {kind = "sum", axis = 0} : (!sums, tensor<70x1xi32>, !rows) -> !sums
  return %2 : !sums
}
