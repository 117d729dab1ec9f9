// The kernel of a scan down columns depends on their number and alignment.

func.func @main(%x: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.cumsum %x {axis = 0} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

// RUN: opfuse-opt %s --emit plan --input x=1024x4096 | filecheck %s --check-prefix=ALIGNED
// ALIGNED:     launch scan_cumsum_columns
// ALIGNED-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=40000x1001 | filecheck %s --check-prefix=BOXES
// RUN: opfuse-opt %s --emit plan --input x=524288x64 | filecheck %s --check-prefix=BOXES
// BOXES:     launch scan_cumsum_boxes
// BOXES-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=100x64 | filecheck %s --check-prefix=TINY
// TINY:     variant ResidentRows<OneScan
// TINY-NOT: launch

// A transposed input is not copied first.
func.func @transposed(%x: tensor<4001x4501xf32>) -> tensor<4501x4001xf32> {
  %0 = opf.transpose %x {perm = [1, 0]} : (tensor<4001x4501xf32>) -> tensor<4501x4001xf32>
  %1 = opf.cumsum %0 {axis = 0} : (tensor<4501x4001xf32>) -> tensor<4501x4001xf32>
  return %1 : tensor<4501x4001xf32>
}

// RUN: opfuse-opt %s --emit plan --entry transposed | filecheck %s --check-prefix=TRANSPOSED
// TRANSPOSED:     memory scratch=0
// TRANSPOSED:     launch scan_cumsum_boxes
// TRANSPOSED-NOT: launch

// The values and the indices of a cummax are one scan.
func.func @maximum(%x: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xi64>) {
  %values, %indices = opf.cummax %x {axis = 0} : (tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xi64>)
  return %values, %indices : tensor<?x?xf32>, tensor<?x?xi64>
}

// RUN: opfuse-opt %s --emit plan --entry maximum --input x=8x3000 | filecheck %s --check-prefix=ONCE
// RUN: opfuse-opt %s --emit plan --entry maximum --input x=4096x4096 | filecheck %s --check-prefix=ONCE
// ONCE:      launch scan
// ONCE-NEXT: variant {{.*(Indexed|OneScan)}}<Body
// ONCE-NOT:  launch
