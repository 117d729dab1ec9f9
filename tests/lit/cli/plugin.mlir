// RUN: opfuse-opt %s --plugin %S/Inputs/plugin.py -p 'to-kernels,sign{by=me}' --check-each | filecheck %s
// RUN: opfuse-opt %s --plugin %S/Inputs/plugin.py --to-cuda --emit cuda | filecheck %s --check-prefix=CUDA
// RUN: opfuse-run %s --plugin %S/Inputs/plugin.py --check | filecheck %s --check-prefix=RAN

// CHECK: mylib.signed = "me"
// CHECK: epilogue(%product: f32) {
// CHECK-NEXT: mylib.softplus %product
// CUDA: = log1p(exp(v0));  // at {{.*}}plugin.mlir:[[# @LINE + 8]]:3
// RAN: check passed
!m = tensor<8x8xf32>
func.func @main(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %1 = opf.exp %0 : (!m) -> !m
  %2 = opf.add %1, %one : (!m, tensor<f32>) -> !m
  %3 = opf.log %2 : (!m) -> !m
  return %3 : !m
}
