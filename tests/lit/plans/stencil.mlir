// RUN: opfuse-opt %s --emit plan --input x=64x56x56x96 | filecheck %s --check-prefix=LARGE
// RUN: opfuse-opt %s --emit plan --input x=1x4x4x96 | filecheck %s --check-prefix=SMALL

// A thread takes 8 pixels of 4 channels, and the weights are first made contiguous along the channels.
// LARGE: launch copy
// LARGE: launch stencil grid=4704

// A small problem gets a thread for each window, and one launch.
// SMALL-NOT: launch copy
// SMALL:     launch stencil grid=12
!x = tensor<?x?x?x96xbf16>
func.func @main(%x: !x, %w: tensor<96x7x7x1xbf16>) -> !x {
  %0 = opf.transpose %w {perm = [3, 1, 2, 0]} : (tensor<96x7x7x1xbf16>) -> tensor<1x7x7x96xbf16>
  %1 = opf.reduce_window %x, %0 {kind = "sum", axes = [1, 2], window = [7, 7], padding = [3, 3, 3, 3]} : (!x, tensor<1x7x7x96xbf16>) -> !x
  return %1 : !x
}
