// A step with no tuned kernel says so.

// RUN: opfuse-opt %s -p to-cuda --remarks -o %t 2>&1 | filecheck %s --check-prefix=REMARK
// REMARK:     slow-paths.mlir:15:3: remark: attention in f64 has no tensor-core kernel
// REMARK-NOT: has no tensor-core kernel

// RUN: opfuse-opt %s --emit plan | filecheck %s --check-prefix=PLAN
// PLAN:      step {{.*}} lines=15
// PLAN-NEXT:   slow attention in f64 has no tensor-core kernel
// PLAN-NOT:    slow

!wide = tensor<2x64x4x32xf64>
!half = tensor<2x64x4x32xf16>
func.func @main(%x: !wide, %y: !half) -> (!wide, !half) {
  %0 = opf.attention %x, %x, %x : (!wide, !wide, !wide) -> !wide
  %1 = opf.attention %y, %y, %y : (!half, !half, !half) -> !half
  return %0, %1 : !wide, !half
}
