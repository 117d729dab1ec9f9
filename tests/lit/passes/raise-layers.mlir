// RUN: opfuse-opt %s -p canonicalize --check-each | filecheck %s

!t = tensor<?x8xf32>
!h = tensor<?x8xbf16>
!r = tensor<?x1xf32>
!s = tensor<f32>

// CHECK-LABEL: @silu
// CHECK-NEXT: opf.silu %x
func.func @silu(%x: !t) -> !t {
  %one = arith.constant dense<1.0> : !s
  %0 = opf.neg %x : (!t) -> !t
  %1 = opf.exp %0 : (!t) -> !t
  %2 = opf.add %1, %one : (!t, !s) -> !t
  %3 = opf.div %one, %2 : (!s, !t) -> !t
  %4 = opf.mul %3, %x : (!t, !t) -> !t
  return %4 : !t
}

// CHECK-LABEL: @gelu
// CHECK-NEXT: opf.gelu %x :
func.func @gelu(%x: !h) -> !h {
  %half = arith.constant dense<0.5> : tensor<bf16>
  %one = arith.constant dense<1.0> : tensor<bf16>
  %two = arith.constant dense<2.0> : tensor<bf16>
  %root = opf.sqrt %two : (tensor<bf16>) -> tensor<bf16>
  %0 = opf.div %x, %root : (!h, tensor<bf16>) -> !h
  %1 = opf.erf %0 : (!h) -> !h
  %2 = opf.add %one, %1 : (tensor<bf16>, !h) -> !h
  %3 = opf.mul %x, %half : (!h, tensor<bf16>) -> !h
  %4 = opf.mul %3, %2 : (!h, !h) -> !h
  return %4 : !h
}

// CHECK-LABEL: @tanh_gelu
// CHECK-NEXT: opf.gelu %x {approximate = "tanh"}
func.func @tanh_gelu(%x: !t) -> !t {
  %half = arith.constant dense<0.5> : !s
  %one = arith.constant dense<1.0> : !s
  %three = arith.constant dense<3.0> : !s
  %small = arith.constant dense<0.044715> : !s
  %slope = arith.constant dense<0.797884583> : !s
  %0 = opf.pow %x, %three : (!t, !s) -> !t
  %1 = opf.mul %small, %0 : (!s, !t) -> !t
  %2 = opf.add %x, %1 : (!t, !t) -> !t
  %3 = opf.mul %2, %slope : (!t, !s) -> !t
  %4 = opf.tanh %3 : (!t) -> !t
  %5 = opf.add %4, %one : (!t, !s) -> !t
  %6 = opf.mul %half, %5 : (!s, !t) -> !t
  %7 = opf.mul %x, %6 : (!t, !t) -> !t
  return %7 : !t
}

// CHECK-LABEL: @softmax
// CHECK-NEXT: opf.softmax %x {axis = -1 : i64}
func.func @softmax(%x: !t) -> !t {
  %0 = opf.reduce %x {kind = "max", axes = [1]} : (!t) -> tensor<?xf32>
  %1 = opf.reshape %0 : (tensor<?xf32>) -> !r
  %2 = opf.broadcast %1 : (!r) -> !t
  %3 = opf.sub %x, %2 : (!t, !t) -> !t
  %4 = opf.exp %3 : (!t) -> !t
  %5 = opf.reduce %4 {kind = "sum", axes = [-1], keepdims} : (!t) -> !r
  %6 = opf.div %4, %5 : (!t, !r) -> !t
  return %6 : !t
}

// CHECK-LABEL: @rms_norm_with_casts
// CHECK-NEXT: opf.rms_norm %x, %weight {eps = 2.500000e-01 : f64}
// CHECK-NEXT: return
func.func @rms_norm_with_casts(%x: !h, %weight: tensor<8xbf16>) -> !h {
  %eighth = arith.constant dense<0.125> : !s
  %eps = arith.constant dense<0.25> : !s
  %0 = opf.cast %x : (!h) -> !t
  %1 = opf.mul %0, %0 : (!t, !t) -> !t
  %2 = opf.reduce %1 {kind = "sum", axes = [1], keepdims} : (!t) -> !r
  %3 = opf.mul %2, %eighth : (!r, !s) -> !r
  %4 = opf.add %3, %eps : (!r, !s) -> !r
  %5 = opf.rsqrt %4 : (!r) -> !r
  %6 = opf.mul %0, %5 : (!t, !r) -> !t
  %7 = opf.cast %6 : (!t) -> !h
  %8 = opf.mul %weight, %7 : (tensor<8xbf16>, !h) -> !h
  return %8 : !h
}

// CHECK-LABEL: @layer_norm
// CHECK-NEXT: opf.layer_norm %x, %weight, %bias {eps = 2.500000e-01 : f64}
// CHECK-NEXT: return
func.func @layer_norm(%x: !t, %weight: tensor<8xf32>, %bias: tensor<8xf32>) -> !t {
  %n = arith.constant dense<8.0> : !s
  %eps = arith.constant dense<0.25> : !s
  %0 = opf.reduce %x {kind = "sum", axes = [1], keepdims} : (!t) -> !r
  %1 = opf.div %0, %n : (!r, !s) -> !r
  %2 = opf.sub %x, %1 : (!t, !r) -> !t
  %3 = opf.mul %2, %2 : (!t, !t) -> !t
  %4 = opf.reduce %3 {kind = "sum", axes = [1], keepdims} : (!t) -> !r
  %5 = opf.div %4, %n : (!r, !s) -> !r
  %6 = opf.add %5, %eps : (!r, !s) -> !r
  %7 = opf.sqrt %6 : (!r) -> !r
  %8 = opf.div %2, %7 : (!t, !r) -> !t
  %9 = opf.mul %8, %weight : (!t, tensor<8xf32>) -> !t
  %10 = opf.add %9, %bias : (!t, tensor<8xf32>) -> !t
  return %10 : !t
}

// CHECK-LABEL: @mean_in_a_narrower_type
// CHECK-NOT: opf.rms_norm
func.func @mean_in_a_narrower_type(%x: !t) -> !t {
  %n = arith.constant dense<8.0> : tensor<bf16>
  %eps = arith.constant dense<0.25> : !s
  %0 = opf.mul %x, %x : (!t, !t) -> !t
  %1 = opf.cast %0 : (!t) -> !h
  %2 = opf.reduce %1 {kind = "sum", axes = [1], keepdims} : (!h) -> tensor<?x1xbf16>
  %3 = opf.div %2, %n : (tensor<?x1xbf16>, tensor<bf16>) -> tensor<?x1xbf16>
  %4 = opf.cast %3 : (tensor<?x1xbf16>) -> !r
  %5 = opf.add %4, %eps : (!r, !s) -> !r
  %6 = opf.rsqrt %5 : (!r) -> !r
  %7 = opf.mul %x, %6 : (!t, !r) -> !t
  return %7 : !t
}

// CHECK-LABEL: @another_gate
// CHECK-NOT: opf.silu
func.func @another_gate(%x: !t, %y: !t) -> !t {
  %0 = opf.sigmoid %y : (!t) -> !t
  %1 = opf.mul %x, %0 : (!t, !t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @maximum_over_another_axis
// CHECK-NOT: opf.softmax %x
func.func @maximum_over_another_axis(%x: !t) -> !t {
  %0 = opf.reduce %x {kind = "max", axes = [0], keepdims} : (!t) -> tensor<1x8xf32>
  %1 = opf.sub %x, %0 : (!t, tensor<1x8xf32>) -> !t
  %2 = opf.exp %1 : (!t) -> !t
  %3 = opf.reduce %2 {kind = "sum", axes = [1], keepdims} : (!t) -> !r
  %4 = opf.div %2, %3 : (!t, !r) -> !t
  return %4 : !t
}

// CHECK-LABEL: @unbiased_variance
// CHECK-NOT: opf.rms_norm
func.func @unbiased_variance(%x: !t) -> !t {
  %n = arith.constant dense<7.0> : !s
  %0 = opf.mul %x, %x : (!t, !t) -> !t
  %1 = opf.reduce %0 {kind = "sum", axes = [1], keepdims} : (!t) -> !r
  %2 = opf.div %1, %n : (!r, !s) -> !r
  %3 = opf.add %2, %n : (!r, !s) -> !r
  %4 = opf.rsqrt %3 : (!r) -> !r
  %5 = opf.mul %x, %4 : (!t, !r) -> !t
  return %5 : !t
}

// The ones give the result its size.
// CHECK-LABEL: @stretched_root
// CHECK-NOT: opf.rsqrt
func.func @stretched_root(%x: tensor<1xf32>, %n: index) -> tensor<?xf32> {
  %one = arith.constant dense<1.0> : !s
  %0 = opf.broadcast %one, %n : (!s, index) -> tensor<?xf32>
  %1 = opf.sqrt %x : (tensor<1xf32>) -> tensor<1xf32>
  %2 = opf.div %0, %1 : (tensor<?xf32>, tensor<1xf32>) -> tensor<?xf32>
  return %2 : tensor<?xf32>
}

// The comparison must see the sigmoid rounded to bf16 before the product, as an unfused program has it.
// CHECK-LABEL: @feeds_a_decision
// CHECK-NOT: opf.silu
// CHECK: opf.compare
func.func @feeds_a_decision(%x: !h, %y: !h) -> tensor<?x8xi1> {
  %0 = opf.sigmoid %x : (!h) -> !h
  %1 = opf.mul %x, %0 : (!h, !h) -> !h
  %2 = opf.add %1, %x : (!h, !h) -> !h
  %3 = opf.compare %2, %y {predicate = "gt"} : (!h, !h) -> tensor<?x8xi1>
  return %3 : tensor<?x8xi1>
}

// A matmul in between ends the chain of rounded steps.
// CHECK-LABEL: @decision_after_a_matmul
// CHECK-NEXT: opf.silu %x
func.func @decision_after_a_matmul(%x: !h, %w: tensor<8x8xbf16>) -> tensor<?xi32> {
  %0 = opf.sigmoid %x : (!h) -> !h
  %1 = opf.mul %x, %0 : (!h, !h) -> !h
  %2 = opf.matmul %1, %w : (!h, tensor<8x8xbf16>) -> !h
  %3 = opf.reduce %2 {kind = "argmax", axes = [1]} : (!h) -> tensor<?xi32>
  return %3 : tensor<?xi32>
}

// An f32 norm's sum of squares would overflow where this one does not.
// CHECK-LABEL: @norm_in_f64
// CHECK: opf.rms_norm {{.*}} -> tensor<?x8xf64>
func.func @norm_in_f64(%x: !t, %weight: tensor<8xf64>) -> !t {
  %0 = opf.cast %x : (!t) -> tensor<?x8xf64>
  %1 = opf.rms_norm %0, %weight {eps = 0.25} : (tensor<?x8xf64>, tensor<8xf64>) -> tensor<?x8xf64>
  %2 = opf.cast %1 : (tensor<?x8xf64>) -> !t
  return %2 : !t
}
