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

// CHECK-LABEL: @scale_on_the_operands_and_casts_around_the_softmax
// CHECK-NOT: opf.mul
// CHECK: kernel.attention {{.*}} {scale = 1.250000e-01 : f64, layout = "dense"}
func.func @scale_on_the_operands_and_casts_around_the_softmax(%q: !t, %k: !t) -> !t {
  %half = arith.constant dense<0.5> : !s
  %four = arith.constant dense<4.0> : !s
  %0 = opf.mul %half, %q : (!s, !t) -> !t
  %1 = opf.div %k, %four : (!t, !s) -> !t
  %2 = opf.transpose %1 {perm = [0, 1, 3, 2]} : (!t) -> !t
  %3 = opf.matmul %0, %2 : (!t, !t) -> !t
  %4 = opf.cast %3 : (!t) -> tensor<2x4x8x8xf32>
  %5 = opf.softmax %4 {axis = -1} : (tensor<2x4x8x8xf32>) -> tensor<2x4x8x8xf32>
  %6 = opf.cast %5 : (tensor<2x4x8x8xf32>) -> !t
  %7 = opf.matmul %6, %k : (!t, !t) -> !t
  return %7 : !t
}

// Some row of this mask hides every key, and its NaN becomes zeros.
// CHECK-LABEL: @mask_by_select
// CHECK: %[[VISIBLE:.*]] = opf.not %hidden
// CHECK: kernel.attention %{{.*}}, %[[VISIBLE]] {
func.func @mask_by_select(%q: !t, %hidden: tensor<2x4x8x1xi1>) -> !t {
  %fill = arith.constant dense<0xFC00> : !s
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %hidden, %fill, %0 : (tensor<2x4x8x1xi1>, !s, !t) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @causal_from_iota
// CHECK-NOT: opf.iota
// CHECK: kernel.attention %{{[0-9]+, %[0-9]+, %[0-9]+}} {scale = 1.000000e+00 : f64, causal = "top_left"
func.func @causal_from_iota(%q: !t) -> !t {
  %fill = arith.constant dense<-1.0e4> : !s
  %keys = opf.iota {axis = 0} : () -> tensor<8xi32>
  %queries = opf.reshape %keys : (tensor<8xi32>) -> tensor<8x1xi32>
  %later = opf.compare %keys, %queries {predicate = "gt"} : (tensor<8xi32>, tensor<8x1xi32>) -> tensor<8x8xi1>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %later, %fill, %0 : (tensor<8x8xi1>, !s, !t) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @causal_added
// CHECK-NOT: opf.select
// CHECK: causal = "top_left"
func.func @causal_added(%q: !t) -> !t {
  %zero = arith.constant dense<0.0> : !s
  %fill = arith.constant dense<-6.0e4> : !s
  %queries = opf.iota {axis = 0} : () -> tensor<8x8xi64>
  %keys = opf.iota {axis = 1} : () -> tensor<8x8xi64>
  %seen = opf.compare %queries, %keys {predicate = "ge"} : (tensor<8x8xi64>, tensor<8x8xi64>) -> tensor<8x8xi1>
  %mask = opf.select %seen, %zero, %fill : (tensor<8x8xi1>, !s, !s) -> tensor<8x8xf16>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.add %0, %mask : (!t, tensor<8x8xf16>) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// One step off the diagonal, the first row keeps no key, and averages the fills.
// CHECK-LABEL: @strictly_earlier_keys
// CHECK-NOT: kernel.attention
func.func @strictly_earlier_keys(%q: !t) -> !t {
  %fill = arith.constant dense<-1.0e4> : !s
  %queries = opf.iota {axis = 0} : () -> tensor<8x8xi32>
  %keys = opf.iota {axis = 1} : () -> tensor<8x8xi32>
  %seen = opf.compare %queries, %keys {predicate = "gt"} : (tensor<8x8xi32>, tensor<8x8xi32>) -> tensor<8x8xi1>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %seen, %0, %fill : (tensor<8x8xi1>, !t, !s) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @repeated_heads
// CHECK: kernel.attention {{.*}} : (tensor<?x5x6x8xf32>, tensor<?x7x2x8xf32>, tensor<?x7x2x8xf32>)
func.func @repeated_heads(%q: tensor<?x6x5x8xf32>, %kv: tensor<?x2x1x7x8xf32>) -> tensor<?x6x5x8xf32> {
  %zero = arith.constant 0 : index
  %batch = tensor.dim %kv, %zero : tensor<?x2x1x7x8xf32>
  %0 = opf.broadcast %kv, %batch : (tensor<?x2x1x7x8xf32>, index) -> tensor<?x2x3x7x8xf32>
  %1 = opf.reshape %0 : (tensor<?x2x3x7x8xf32>) -> tensor<?x6x7x8xf32>
  %2 = opf.transpose %1 {perm = [0, 1, 3, 2]} : (tensor<?x6x7x8xf32>) -> tensor<?x6x8x7xf32>
  %3 = opf.matmul %q, %2 : (tensor<?x6x5x8xf32>, tensor<?x6x8x7xf32>) -> tensor<?x6x5x7xf32>
  %4 = opf.softmax %3 {axis = -1} : (tensor<?x6x5x7xf32>) -> tensor<?x6x5x7xf32>
  %5 = opf.matmul %4, %1 : (tensor<?x6x5x7xf32>, tensor<?x6x7x8xf32>) -> tensor<?x6x5x8xf32>
  return %5 : tensor<?x6x5x8xf32>
}

// Heads that cycle, 0 1 0 1 0 1, are not the groups that attention reads.
// CHECK-LABEL: @tiled_heads
// CHECK: kernel.attention {{.*}} : (tensor<1x5x6x8xf32>, tensor<1x7x6x8xf32>, tensor<1x7x6x8xf32>)
func.func @tiled_heads(%q: tensor<1x5x6x8xf32>, %kv: tensor<1x7x1x2x8xf32>) -> tensor<1x5x6x8xf32> {
  %0 = opf.broadcast %kv : (tensor<1x7x1x2x8xf32>) -> tensor<1x7x3x2x8xf32>
  %1 = opf.reshape %0 : (tensor<1x7x3x2x8xf32>) -> tensor<1x7x6x8xf32>
  %2 = opf.attention %q, %1, %1 : (tensor<1x5x6x8xf32>, tensor<1x7x6x8xf32>, tensor<1x7x6x8xf32>) -> tensor<1x5x6x8xf32>
  return %2 : tensor<1x5x6x8xf32>
}
