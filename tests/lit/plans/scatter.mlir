// The strategy of a scatter that adds depends on how many destinations it has, and on whether it moves whole rows.

func.func @main(%x: tensor<?x?xf32> {opf.donate}, %at: tensor<?x1xi64>, %y: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = opf.scatter_reduce %x, %at, %y {kind = "sum", axis = 0} : (tensor<?x?xf32>, tensor<?x1xi64>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}

// RUN: opfuse-opt %s --emit plan --input x=128x1 --input at=200x1 --input y=200x1 | filecheck %s --check-prefix=FEW
// FEW:     launch scatter_reduce_direct
// FEW-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=1000x1 --input at=4000x1 --input y=4000x1 | filecheck %s --check-prefix=SMALL
// SMALL:     memory scratch=0
// SMALL:     launch scatter_reduce_shared
// SMALL-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=1000x1 --input at=400000x1 --input y=400000x1 | filecheck %s --check-prefix=HISTOGRAM
// HISTOGRAM-COUNT-2: launch scatter_reduce_shared

// RUN: opfuse-opt %s --emit plan --input x=1000000x1 --input at=8000000x1 --input y=8000000x1 | filecheck %s --check-prefix=MANY
// MANY:     launch scatter_reduce_bins
// MANY:     launch scatter_reduce_binned
// MANY-NOT: launch

// The donated tensor is updated in place, so the work does not grow with it.
// RUN: opfuse-opt %s --emit plan --input x=100000x2048 --input at=512x1 --input y=512x2048 | filecheck %s --check-prefix=ROWS
// ROWS-NOT: launch copy
// ROWS:     launch scatter_reduce_block_sorted
// ROWS-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=50000x64 --input at=50000x1 --input y=50000x64 | filecheck %s --check-prefix=MORE
// MORE:     launch scatter_reduce_row_bins
// MORE:     launch scatter_reduce_block_sorted
// MORE-NOT: launch

// Two more launches, which spread frequent rows over the blocks, cost a large scatter little.
// RUN: opfuse-opt %s --emit plan --input x=100000x64 --input at=1000000x1 --input y=1000000x64 | filecheck %s --check-prefix=MOST
// MOST:     launch scatter_reduce_frequent_rows
// MOST:     launch scatter_reduce_row_bins
// MOST:     launch scatter_reduce_block_sorted
// MOST:     launch scatter_reduce_spare_rows
// MOST-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=100000x64 --input at=5000000x1 --input y=5000000x64 | filecheck %s --check-prefix=HUGE
// HUGE:     launch scatter_reduce_keys
// HUGE-NOT: launch copy
// HUGE:     launch scatter_reduce_segments
// HUGE-NOT: launch copy

// Any order gives the same sum of integers.
func.func @count(%x: tensor<100000xi32> {opf.donate}, %at: tensor<50000xi64>, %y: tensor<50000xi32>) -> tensor<100000xi32> {
  %0 = opf.scatter_reduce %x, %at, %y {kind = "sum", axis = 0} : (tensor<100000xi32>, tensor<50000xi64>, tensor<50000xi32>) -> tensor<100000xi32>
  return %0 : tensor<100000xi32>
}

// RUN: opfuse-opt %s --emit plan --entry count | filecheck %s --check-prefix=INTEGERS
// INTEGERS:     launch scatter_reduce_atomic
// INTEGERS-NOT: launch

// A warp finds the updates of its row among a few thousand. Nothing else reads the ReLU's result, so it is updated in place.
func.func @after_relu(%x: tensor<90x4096xbf16>, %at: tensor<64x1xi64>, %y: tensor<64x4096xbf16>) -> tensor<90x4096xbf16> {
  %0 = opf.relu %x : (tensor<90x4096xbf16>) -> tensor<90x4096xbf16>
  %1 = opf.scatter_reduce %0, %at, %y {kind = "sum", axis = 0} : (tensor<90x4096xbf16>, tensor<64x1xi64>, tensor<64x4096xbf16>) -> tensor<90x4096xbf16>
  return %1 : tensor<90x4096xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry after_relu | filecheck %s --check-prefix=SPENT
// SPENT:     memory scratch=0
// SPENT:     launch map_relu
// SPENT:     launch scatter_reduce_wide_rows
// SPENT-NOT: launch

func.func @relu_is_returned(%x: tensor<90x64xf32>, %at: tensor<8x1xi64>, %y: tensor<8x64xf32>) -> (tensor<90x64xf32>, tensor<90x64xf32>) {
  %0 = opf.relu %x : (tensor<90x64xf32>) -> tensor<90x64xf32>
  %1 = opf.scatter_reduce %0, %at, %y {kind = "sum", axis = 0} : (tensor<90x64xf32>, tensor<8x1xi64>, tensor<8x64xf32>) -> tensor<90x64xf32>
  return %0, %1 : tensor<90x64xf32>, tensor<90x64xf32>
}

// RUN: opfuse-opt %s --emit plan --entry relu_is_returned | filecheck %s --check-prefix=KEPT
// KEPT:      launch scatter_reduce
// KEPT:      buffers %at, %y, result0, result1
// KEPT-NEXT: return result0{{.*}}, result1
