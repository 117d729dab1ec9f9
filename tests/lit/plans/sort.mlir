// The length of the rows decides how they are sorted.

func.func @sort(%x: tensor<?x?xbf16>) -> tensor<?x?xi64> {
  %values, %indices = opf.sort %x {axis = 1} : (tensor<?x?xbf16>) -> (tensor<?x?xbf16>, tensor<?x?xi64>)
  return %indices : tensor<?x?xi64>
}

// RUN: opfuse-opt %s --emit plan --entry sort --input x=100000x9 | filecheck %s --check-prefix=TINY
// RUN: opfuse-opt %s --emit plan --entry sort --input x=100x100 | filecheck %s --check-prefix=TINY
// TINY:     launch sort{{.*}}_ranks
// TINY-NOT: launch

// RUN: opfuse-opt %s --emit plan --entry sort --input x=10000x100 | filecheck %s --check-prefix=SHORT
// SHORT:     launch sort{{.*}}_merge grid=1250
// SHORT-NOT: launch

// RUN: opfuse-opt %s --emit plan --entry sort --input x=1000x5000 | filecheck %s --check-prefix=BLOCK
// BLOCK:     launch sort{{.*}}_block grid=1000
// BLOCK-NOT: launch

// There is a pass for each byte of the key.
// RUN: opfuse-opt %s --emit plan --entry sort --input x=1x16777216 | filecheck %s --check-prefix=LONG
// LONG:         launch sort{{.*}}_histogram
// LONG-COUNT-2: launch sort{{.*}}_radix
// LONG-NOT:     launch

func.func @topk(%x: tensor<?x?xf32>) -> tensor<?x50xf32> {
  %values, %indices = opf.topk %x {k = 50} : (tensor<?x?xf32>) -> (tensor<?x50xf32>, tensor<?x50xi32>)
  return %values : tensor<?x50xf32>
}

// One very long row still fills the GPU, in segments.
// RUN: opfuse-opt %s --emit plan --entry topk --input x=1x10000000 | filecheck %s --check-prefix=SELECT
// SELECT:     launch topk{{.*}}_select grid=132
// SELECT:     launch topk{{.*}}_block grid=1
// SELECT-NOT: launch

// A static length of up to 512 makes the sort a scan, which stores only the results that are read.
func.func @short(%x: tensor<?x6xbf16>) -> tensor<?x6xbf16> {
  %0 = opf.tanh %x : (tensor<?x6xbf16>) -> tensor<?x6xbf16>
  %values, %indices = opf.sort %0 {axis = 1} : (tensor<?x6xbf16>) -> (tensor<?x6xbf16>, tensor<?x6xi64>)
  return %values : tensor<?x6xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry short --input x=1536x6 | filecheck %s --check-prefix=FUSED
// FUSED:     memory scratch=0
// FUSED:     launch scan_tanh_sort
// FUSED-NOT: launch
