// RUN: opfuse-opt %s -p route-attention --check-each | filecheck %s

!t = tensor<2x4x8x8xf16>
!s = tensor<f16>

// CHECK-LABEL: @op
// CHECK-NEXT: kernel.attention %q, %q, %q {causal = "top_left", layout = "dense"}
func.func @op(%q: !t) -> (!t, tensor<2x4x8xf32>) {
  %0, %lse = opf.attention %q, %q, %q {causal = "top_left"} : (!t, !t, !t) -> (!t, tensor<2x4x8xf32>)
  return %0, %lse : !t, tensor<2x4x8xf32>
}

// CHECK-LABEL: @scaled_and_masked
// CHECK: kernel.attention %{{.*}}, %mask {scale = 2.500000e-01 : f64, layout = "dense"}
// CHECK-NOT: opf.matmul
func.func @scaled_and_masked(%q: !t, %keys: !t, %v: !t, %mask: tensor<8x8xf16>) -> !t {
  %four = arith.constant dense<4.0> : !s
  %0 = opf.matmul %q, %keys : (!t, !t) -> !t
  %1 = opf.div %0, %four : (!t, !s) -> !t
  %2 = opf.add %mask, %1 : (tensor<8x8xf16>, !t) -> !t
  %3 = opf.softmax %2 {axis = 3} : (!t) -> !t
  %4 = opf.matmul %3, %v : (!t, !t) -> !t
  return %4 : !t
}

// CHECK-LABEL: @heads_folded_and_no_scale
// CHECK: kernel.attention {{.*}} {scale = 1.000000e+00 : f64, layout = "dense"}
func.func @heads_folded_and_no_scale(%q: tensor<?x?x8xf32>, %keys: tensor<?x8x5xf32>, %v: tensor<?x5x3xf32>) -> tensor<?x?x3xf32> {
  %0 = opf.matmul %q, %keys : (tensor<?x?x8xf32>, tensor<?x8x5xf32>) -> tensor<?x?x5xf32>
  %1 = opf.softmax %0 {axis = -1} : (tensor<?x?x5xf32>) -> tensor<?x?x5xf32>
  %2 = opf.matmul %1, %v : (tensor<?x?x5xf32>, tensor<?x5x3xf32>) -> tensor<?x?x3xf32>
  return %2 : tensor<?x?x3xf32>
}

// CHECK-LABEL: @not_over_the_keys
// CHECK-NOT: kernel.attention
func.func @not_over_the_keys(%q: !t) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = 2} : (!t) -> !t
  %2 = opf.matmul %1, %q : (!t, !t) -> !t
  return %2 : !t
}

// CHECK-LABEL: @weights_are_wanted
// CHECK-NOT: kernel.attention
func.func @weights_are_wanted(%q: !t) -> (!t, !t) {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %1, %q : (!t, !t) -> !t
  return %2, %1 : !t, !t
}

// CHECK-LABEL: @scale_is_an_argument
// CHECK-NOT: kernel.attention
func.func @scale_is_an_argument(%q: !t, %scale: !s) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.mul %0, %scale : (!t, !s) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @weights_on_the_right
// CHECK-NOT: kernel.attention
func.func @weights_on_the_right(%q: !t) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %q, %1 : (!t, !t) -> !t
  return %2 : !t
}
