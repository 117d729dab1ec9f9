// Products in f32, f64 and integers, and very small ones, choose among the emulated, tiled and direct kernels.

!f32 = tensor<?x?xf32>
func.func @main(%a: !f32, %b: !f32) -> !f32 {
  %0 = opf.matmul %a, %b : (!f32, !f32) -> !f32
  return %0 : !f32
}

func.func @two(%a: !f32, %b: !f32, %c: !f32) -> (!f32, !f32) {
  %0 = opf.matmul %a, %b : (!f32, !f32) -> !f32
  %1 = opf.matmul %a, %c : (!f32, !f32) -> !f32
  return %0, %1 : !f32, !f32
}

!batch = tensor<?x?x?xbf16>
func.func @batch(%a: !batch) -> !batch {
  %0 = opf.matmul %a, %a : (!batch, !batch) -> !batch
  return %0 : !batch
}

func.func @others(%a: tensor<999x999xf64>, %b: tensor<999x999xi32>) -> (tensor<999x999xf64>, tensor<999x999xi32>) {
  %0 = opf.matmul %a, %a : (tensor<999x999xf64>, tensor<999x999xf64>) -> tensor<999x999xf64>
  %1 = opf.matmul %b, %b : (tensor<999x999xi32>, tensor<999x999xi32>) -> tensor<999x999xi32>
  return %0, %1 : tensor<999x999xf64>, tensor<999x999xi32>
}

// On Hopper, a large f32 product splits its operands into bf16 terms. Odd sizes need no other copy.
// RUN: opfuse-opt %s --emit plan --input a=4095x4097 --input b=4097x4099 | filecheck %s --check-prefix=LARGE
// LARGE:      step gemm
// LARGE-NEXT:   launch split_into_bf16
// LARGE:        launch gemm_emulated_128x128 grid=132
// LARGE-NOT:    launch

// Products that share A split it once.
// RUN: opfuse-opt %s --emit plan --entry two --input a=4096x768 --input b=768x768 --input c=768x256 \
// RUN:   | filecheck %s --check-prefix=TWO
// TWO:      launch split_into_bf16
// TWO:      launch gemm_emulated
// TWO-NEXT:   variant HorizontalFusion
// TWO-NOT:  launch

// With --tf32, the tensor cores take the operands as they are.
// RUN: opfuse-opt %s --emit plan --tf32 --input a=4096x4096 --input b=4096x4096 | filecheck %s --check-prefix=TF32
// TF32-NOT: split_into_bf16
// TF32:     launch gemm_{{[0-9]+x[0-9]+}}

// Splitting does not pay for few rows, and sm_80 has no emulation. Both read the operands in place.
// RUN: opfuse-opt %s --emit plan --input a=32x4096 --input b=4096x4096 | filecheck %s --check-prefix=TILED
// RUN: opfuse-opt %s --emit plan --input a=4095x4097 --input b=4097x4099 --target sm_80 \
// RUN:   | filecheck %s --check-prefix=TILED
// TILED:      step gemm
// TILED-NEXT:   launch gemm_{{(partial_)?}}tiled
// TILED-NEXT:     variant TiledGemm<F64Warp,

// A dot product is shared among all the multiprocessors.
// RUN: opfuse-opt %s --emit plan --input a=1x16777216 --input b=16777216x1 | filecheck %s --check-prefix=DOT
// DOT: launch gemm_partial_direct_1x1 grid={{[1-9][0-9][0-9]+}}
// DOT: launch gemm_sum

// The smallest matrices take a few threads each, and the next a warp.
// RUN: opfuse-opt %s --emit plan --entry batch --input a=8192x4x4 | filecheck %s --check-prefix=THREAD
// RUN: opfuse-opt %s --emit plan --entry batch --input a=8192x31x31 | filecheck %s --check-prefix=WARP
// THREAD:    launch gemm_direct_4x4 grid=64
// WARP:      step gemm
// WARP-NEXT:   launch gemm_tiled_32x32 grid=8192 cluster=1 threads=32
// WARP-NEXT:     variant TiledGemm<HalfWarp,

// RUN: opfuse-opt %s --emit plan --entry others | filecheck %s --check-prefix=OTHERS
// OTHERS: variant TiledGemm<F64Warp, StridedLayout<f64,
// OTHERS: variant TiledGemm<SimtWarp, StridedLayout<i32,
