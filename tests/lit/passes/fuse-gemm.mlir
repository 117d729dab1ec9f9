// RUN: opfuse-opt %s --fuse-gemm --check-each | filecheck %s
// RUN: opfuse-opt %s --fuse-gemm=skip=grow_epilogue,grow_shared_epilogue | filecheck %s --check-prefix=SKIP

!m = tensor<8x8xf16>

// CHECK-LABEL: @bias_activation_residual
// CHECK-NEXT: %[[Y:.*]] = kernel.gemm %x, %w, %bias, %residual :
// CHECK-NEXT: epilogue(%product: f16, %[[BIAS:.*]]: f16, %[[RESIDUAL:.*]]: f16) {
// CHECK-NEXT:   %[[A:.*]] = opf.add %product, %[[BIAS]]
// CHECK-NEXT:   %[[B:.*]] = opf.gelu %[[A]] {approximate = "tanh"}
// CHECK-NEXT:   %[[C:.*]] = opf.sub %[[RESIDUAL]], %[[B]]
// CHECK-NEXT:   kernel.yield %[[C]]
// CHECK-NEXT: }
// CHECK-NEXT: return %[[Y]]
// SKIP-LABEL: @bias_activation_residual
// SKIP: kernel.yield %product
func.func @bias_activation_residual(%x: !m, %w: !m, %bias: tensor<8xf16>, %residual: !m) -> !m {
  %0 = opf.matmul %x, %w : (!m, !m) -> !m
  %1 = opf.add %0, %bias : (!m, tensor<8xf16>) -> !m
  %2 = opf.gelu %1 {approximate = "tanh"} : (!m) -> !m
  %3 = opf.sub %residual, %2 : (!m, !m) -> !m
  return %3 : !m
}

// The kernel moves below a residual that is defined after the product.
// CHECK-LABEL: @late_residual
// CHECK-NEXT: %late = opf.softmax
// CHECK-NEXT: kernel.gemm %x, %x, %late :
func.func @late_residual(%x: !m) -> !m {
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %late = opf.softmax %x {axis = 0} : (!m) -> !m
  %1 = opf.add %0, %late : (!m, !m) -> !m
  return %1 : !m
}

// CHECK-LABEL: @diamond_and_constant
// CHECK-NEXT: %{{[0-9]+}} = kernel.gemm %x, %x :
// CHECK:        arith.constant 2.000000e+00 : f16
// CHECK:      }
// CHECK-NEXT: return
func.func @diamond_and_constant(%x: !m) -> !m {
  %two = arith.constant dense<2.0> : tensor<f16>
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %1 = opf.mul %0, %two : (!m, tensor<f16>) -> !m
  %2 = opf.tanh %0 : (!m) -> !m
  %3 = opf.max %1, %2 : (!m, !m) -> !m
  return %3 : !m
}

// The product's other reader moves below the kernel, which now has two results.
// CHECK-LABEL: @shared_product
// CHECK-NEXT: %[[RAW:.*]], %[[RELU:.*]] = kernel.gemm
// CHECK:      opf.softmax %[[RAW]]
func.func @shared_product(%x: !m) -> (!m, !m) {
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %1 = opf.softmax %0 {axis = 0} : (!m) -> !m
  %2 = opf.relu %0 : (!m) -> !m
  return %1, %2 : !m, !m
}

// CHECK-LABEL: @gate_and_up
// CHECK-NEXT: kernel.gemm %x, %gate, %up {products = 2 : i64} :
// CHECK-NOT:  kernel.gemm
func.func @gate_and_up(%x: !m, %gate: !m, %up: !m) -> !m {
  %0 = opf.matmul %x, %gate : (!m, !m) -> !m
  %1 = opf.matmul %x, %up : (!m, !m) -> !m
  %2 = opf.silu %0 : (!m) -> !m
  %3 = opf.mul %2, %1 : (!m, !m) -> !m
  return %3 : !m
}

// CHECK-LABEL: @through_reshape
// CHECK-NEXT: %[[FLAT:.*]] = opf.reshape %residual : (tensor<2x?x8xf16>) -> tensor<?x8xf16>
// CHECK-NEXT: kernel.gemm %x, %w, %[[FLAT]] :
// CHECK:      opf.reshape
// CHECK-NEXT: return
func.func @through_reshape(%x: tensor<?x8xf16>, %w: !m, %residual: tensor<2x?x8xf16>) -> tensor<2x?x8xf16> {
  %0 = opf.matmul %x, %w : (tensor<?x8xf16>, !m) -> tensor<?x8xf16>
  %1 = opf.reshape %0 : (tensor<?x8xf16>) -> tensor<2x4x8xf16>
  %2 = opf.add %1, %residual : (tensor<2x4x8xf16>, tensor<2x?x8xf16>) -> tensor<2x?x8xf16>
  return %2 : tensor<2x?x8xf16>
}

// Not fused: the products have different left operands.
// CHECK-LABEL: @unrelated_products
// CHECK-NOT:  products = 2
// CHECK:      kernel.gemm
// CHECK-NOT:  products = 2
// CHECK:      kernel.gemm
func.func @unrelated_products(%x: !m, %y: !m) -> !m {
  %0 = opf.matmul %x, %y : (!m, !m) -> !m
  %1 = opf.matmul %y, %y : (!m, !m) -> !m
  %2 = opf.mul %0, %1 : (!m, !m) -> !m
  return %2 : !m
}

// Not fused: that would be a cycle.
// CHECK-LABEL: @operand_needs_the_product
// CHECK:      kernel.yield %product
// CHECK:      opf.add {{.*}} -> tensor<8x8xf16>
func.func @operand_needs_the_product(%x: !m) -> !m {
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %1 = opf.transpose %0 {perm = [1, 0]} : (!m) -> !m
  %2 = opf.add %0, %1 : (!m, !m) -> !m
  return %2 : !m
}

// Not fused: one row of product would have to become many.
// CHECK-LABEL: @stretched_product
// CHECK:      kernel.yield %product
// CHECK:      opf.add {{.*}} -> tensor<?x8xf16>
func.func @stretched_product(%x: tensor<1x8xf16>, %w: !m, %rows: tensor<?x8xf16>) -> tensor<?x8xf16> {
  %0 = opf.matmul %x, %w : (tensor<1x8xf16>, !m) -> tensor<1x8xf16>
  %1 = opf.add %0, %rows : (tensor<1x8xf16>, tensor<?x8xf16>) -> tensor<?x8xf16>
  return %1 : tensor<?x8xf16>
}

// The reduction casts and takes magnitudes itself, so the product is stored once, and narrow.
// CHECK-LABEL: @before_quantising
// CHECK:      kernel.gemm %x, %w : {{.*}} -> tensor<8x8xf16>
// CHECK-NEXT: epilogue
// CHECK-NEXT:   kernel.yield %product
func.func @before_quantising(%x: !m, %w: !m) -> tensor<8x8xf32> {
  %0 = opf.matmul %x, %w : (!m, !m) -> !m
  %1 = opf.cast %0 : (!m) -> tensor<8x8xf32>
  %2 = opf.abs %1 : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %3 = opf.reduce %2 {kind = "max", axes = [1], keepdims} : (tensor<8x8xf32>) -> tensor<8x1xf32>
  %4 = opf.div %1, %3 : (tensor<8x8xf32>, tensor<8x1xf32>) -> tensor<8x8xf32>
  return %4 : tensor<8x8xf32>
}

// CHECK-LABEL: @cast_row
// CHECK-NEXT: kernel.gemm %x, %w, %scale :
// CHECK-NEXT: epilogue(%product: f16, %[[SCALE:.*]]: f32) {
// CHECK-NEXT:   opf.cast %[[SCALE]]
func.func @cast_row(%x: !m, %w: !m, %scale: tensor<8xf32>) -> !m {
  %0 = opf.matmul %x, %w : (!m, !m) -> !m
  %1 = opf.cast %scale : (tensor<8xf32>) -> tensor<8xf16>
  %2 = opf.mul %0, %1 : (!m, tensor<8xf16>) -> !m
  return %2 : !m
}

// CHECK-LABEL: @short_dots
// CHECK:      %[[P:.*]] = opf.mul {{.*}} -> tensor<?x3xf32>
// CHECK-NEXT: %[[S:.*]] = opf.reduce %[[P]] {{.*}}kind = "sum"
// CHECK-NEXT: opf.cast %[[S]] : (tensor<?xf32>) -> tensor<?xf16>
func.func @short_dots(%x: tensor<?x3xf16>, %v: tensor<3xf16>) -> tensor<?xf16> {
  %0 = opf.matmul %x, %v : (tensor<?x3xf16>, tensor<3xf16>) -> tensor<?xf16>
  return %0 : tensor<?xf16>
}

// CHECK-LABEL: @other_dots
// CHECK: kernel.gemm %long, %u
// CHECK: kernel.gemm %any, %v
// CHECK: kernel.gemm %codes, %w
func.func @other_dots(%long: tensor<2x300xf16>, %u: tensor<300xf16>, %any: tensor<2x?xf16>, %v: tensor<?xf16>,
                      %codes: tensor<2x3xi8>, %w: tensor<3xi8>) -> (tensor<2xf16>, tensor<2xf16>, tensor<2xi32>) {
  %0 = opf.matmul %long, %u : (tensor<2x300xf16>, tensor<300xf16>) -> tensor<2xf16>
  %1 = opf.matmul %any, %v : (tensor<2x?xf16>, tensor<?xf16>) -> tensor<2xf16>
  %2 = opf.matmul %codes, %w : (tensor<2x3xi8>, tensor<3xi8>) -> tensor<2xi32>
  return %0, %1, %2 : tensor<2xf16>, tensor<2xf16>, tensor<2xi32>
}
