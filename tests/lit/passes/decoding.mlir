// RUN: opfuse-opt %s --outline-decoding | filecheck %s --check-prefix=OUTLINED
// RUN: opfuse-opt %s -p to-kernels | filecheck %s
// RUN: opfuse-opt %s --outline-decoding --remarks 2>&1 >/dev/null | filecheck %s --check-prefix=REMARK

!x = tensor<4x32xbf16>
!w = tensor<32x8xbf16>
!y = tensor<4x8xbf16>
!bytes = tensor<32x8xi8>
!fp8 = tensor<32x8xf8E4M3FN>
!row = tensor<8xf32>

// OUTLINED-LABEL: @groups
// OUTLINED:   %[[W:.*]] = kernel.decode %words, %scales
// OUTLINED:   kernel.gemm %x, %[[W]] :
// CHECK-LABEL: @groups
// CHECK:      kernel.gemm %x, %{{[^,]*}}, %words, %scales, %bias :
// CHECK-NEXT: right(
// CHECK:        %[[WORD:.*]] = kernel.load %words_1
// CHECK:        kernel.field %[[WORD]]
// CHECK:        kernel.load %scales_1
// CHECK:      epilogue(
// CHECK-NEXT:   opf.add
func.func @groups(%x: !x, %words: tensor<4x8xi32>, %scales: tensor<2x8xbf16>, %bias: tensor<8xbf16>) -> !y {
  %0 = opf.unpack %words {bits = 4, axis = 0} : (tensor<4x8xi32>) -> tensor<32x8xui8>
  %1 = opf.dequantize %0, %scales {block = [16, 1]} : (tensor<32x8xui8>, tensor<2x8xbf16>) -> !w
  %2 = opf.matmul %x, %1 : (!x, !w) -> !y
  %3 = opf.add %2, %bias : (!y, tensor<8xbf16>) -> !y
  return %3 : !y
}

// A scale that ignores k follows the sum. Gate and up still share a kernel.
// CHECK-LABEL: @columns
// CHECK:      kernel.gemm {{.*}} {products = 2 : i64}
// CHECK-NEXT: right(%gate_1: tensor<32x8xi8>) {
// CHECK:      right_1(%up_1: tensor<32x8xi8>) {
// CHECK:      epilogue(%product: f32, %product_1: f32, %[[SCALE:.*]]: f32) {
// CHECK-NEXT:   opf.mul %product, %[[SCALE]]
func.func @columns(%x: !x, %gate: !bytes, %up: !bytes, %scale: !row) -> !y {
  %0 = opf.dequantize %gate, %scale {block = [0, 1]} : (!bytes, !row) -> !w
  %1 = opf.dequantize %up, %scale {block = [0, 1]} : (!bytes, !row) -> !w
  %2 = opf.matmul %x, %0 : (!x, !w) -> !y
  %3 = opf.matmul %x, %1 : (!x, !w) -> !y
  %4 = opf.mul %2, %3 : (!y, !y) -> !y
  return %4 : !y
}

// CHECK-LABEL: @plain_codes
// CHECK:      kernel.gemm %a, %b,
// CHECK-NEXT: epilogue(%product: i32,
func.func @plain_codes(%a: tensor<4x32xi8>, %s: tensor<4x1xf32>, %b: !bytes, %t: !row) -> !y {
  %0 = opf.dequantize %a, %s {block = [1, 0]} : (tensor<4x32xi8>, tensor<4x1xf32>) -> !x
  %1 = opf.dequantize %b, %t {block = [0, 1]} : (!bytes, !row) -> !w
  %2 = opf.matmul %0, %1 : (!x, !w) -> !y
  return %2 : !y
}

// CHECK-LABEL: @fp8_blocks
// CHECK:      kernel.gemm
// CHECK-NEXT: left(%a_1: tensor<4x32xf8E4M3FN>, %s_1: tensor<4x2xf32>) {
// CHECK:      right(%b_1: tensor<32x8xf8E4M3FN>, %t_1: tensor<2x1xf32>) {
func.func @fp8_blocks(%a: tensor<4x32xf8E4M3FN>, %s: tensor<4x2xf32>, %b: !fp8, %t: tensor<2x1xf32>) -> !y {
  %0 = opf.dequantize %a, %s {block = [1, 16]} : (tensor<4x32xf8E4M3FN>, tensor<4x2xf32>) -> !x
  %1 = opf.dequantize %b, %t {block = [16, 16]} : (!fp8, tensor<2x1xf32>) -> !w
  %2 = opf.matmul %0, %1 : (!x, !w) -> !y
  return %2 : !y
}

// CHECK-LABEL: @weight_on_the_left
// CHECK:      kernel.gemm %x,
// CHECK-NEXT: right(%w_1: tensor<32x8xi8>) {
// REMARK: 'opf.matmul' was transposed, since its left factor is a quantised weight
func.func @weight_on_the_left(%w: !bytes, %x: tensor<8xbf16>) -> tensor<32xbf16> {
  %0 = opf.cast %w : (!bytes) -> !w
  %1 = opf.matmul %0, %x : (!w, tensor<8xbf16>) -> tensor<32xbf16>
  return %1 : tensor<32xbf16>
}

// Codes are stored, and not made again for each row of the product.
// CHECK-LABEL: @quantised_here
// CHECK:      %[[CODES:.*]] = kernel.map %w : {{.*}} -> tensor<32x8xf8E4M3FN>
// CHECK:      kernel.gemm %x, %{{.*}}, %[[CODES]] :
func.func @quantised_here(%x: !x, %w: !w) -> !y {
  %0 = opf.cast %w : (!w) -> !fp8
  %1 = opf.cast %0 : (!fp8) -> !w
  %2 = opf.matmul %x, %1 : (!x, !w) -> !y
  return %2 : !y
}

// CHECK-LABEL: @no_smaller
// CHECK:     kernel.map
// CHECK-NOT: right(
func.func @no_smaller(%x: !x, %w: !w, %mask: !bytes) -> !y {
  %0 = opf.cast %mask : (!bytes) -> !w
  %1 = opf.add %0, %w : (!w, !w) -> !w
  %2 = opf.matmul %x, %1 : (!x, !w) -> !y
  return %2 : !y
}

// CHECK-LABEL: @f64
// CHECK:     kernel.map
// CHECK-NOT: right(
// REMARK: decoding.mlir:{{[0-9]+}}:3: remark: 'opf.matmul' was not made to decode its right factor: it is no float of 16 or 32 bits, so it is expanded in memory
func.func @f64(%x: tensor<4x32xf64>, %w: !bytes) -> tensor<4x8xf64> {
  %0 = opf.cast %w : (!bytes) -> tensor<32x8xf64>
  %1 = opf.matmul %x, %0 : (tensor<4x32xf64>, tensor<32x8xf64>) -> tensor<4x8xf64>
  return %1 : tensor<4x8xf64>
}

// CHECK-LABEL: @dynamic_slice
// CHECK:     kernel.map
// CHECK-NOT: right(
// REMARK: a slice of it has no static bounds, so it is expanded in memory
func.func @dynamic_slice(%x: !x, %w: !bytes, %from: index, %to: index) -> tensor<4x?xbf16> {
  %0 = opf.cast %w : (!bytes) -> !w
  %1 = opf.slice %0, %from, %to {axis = 1} : (!w, index, index) -> tensor<32x?xbf16>
  %2 = opf.matmul %x, %1 : (!x, tensor<32x?xbf16>) -> tensor<4x?xbf16>
  return %2 : tensor<4x?xbf16>
}

// CHECK-LABEL: @embedding
// CHECK:     kernel.map {{.*}} -> tensor<?x8xbf16>
// CHECK:       kernel.field
// CHECK-NOT: kernel.map
func.func @embedding(%ids: tensor<?xi32>, %words: tensor<32x1xi32>, %scales: tensor<32x2xbf16>) -> tensor<?x8xbf16> {
  %0 = opf.unpack %words {bits = 4, axis = 1} : (tensor<32x1xi32>) -> tensor<32x8xui8>
  %1 = opf.dequantize %0, %scales {block = [1, 4]} : (tensor<32x8xui8>, tensor<32x2xbf16>) -> !w
  %2 = opf.take %1, %ids {axis = 0} : (!w, tensor<?xi32>) -> tensor<?x8xbf16>
  return %2 : tensor<?x8xbf16>
}
