// RUN: opfuse-opt %s -p canonicalize,dce --check-each | filecheck %s

!x = tensor<4x8xbf16>
!w = tensor<8x8xbf16>
!words = tensor<8x1xi32>
!wide = tensor<8x8xi32>

// CHECK-LABEL: @shifts
// CHECK:      %[[CODES:.*]] = opf.unpack %words {bits = 4 : i64, axis = 1 : i64}
// CHECK-NEXT: %[[W:.*]] = opf.dequantize %[[CODES]], %scale, %eight {block = [1 : i64, 0 : i64]} : {{.*}} -> tensor<8x8xbf16>
// CHECK-NEXT: opf.matmul %x, %[[W]]
func.func @shifts(%x: !x, %words: !words, %scale: tensor<8x1xf32>) -> !x {
  %shifts = arith.constant dense<[0, 4, 8, 12, 16, 20, 24, 28]> : tensor<8xi32>
  %mask = arith.constant dense<15> : tensor<i32>
  %eight = arith.constant dense<8> : tensor<i32>
  %0 = opf.shift_right %words, %shifts : (!words, tensor<8xi32>) -> !wide
  %1 = opf.and %0, %mask : (!wide, tensor<i32>) -> !wide
  %2 = opf.sub %1, %eight : (!wide, tensor<i32>) -> !wide
  %3 = opf.cast %2 : (!wide) -> tensor<8x8xf32>
  %4 = opf.mul %3, %scale : (tensor<8x8xf32>, tensor<8x1xf32>) -> tensor<8x8xf32>
  %5 = opf.cast %4 : (tensor<8x8xf32>) -> !w
  %6 = opf.matmul %x, %5 : (!x, !w) -> !x
  return %6 : !x
}

// CHECK-LABEL: @interleaved
// CHECK:      opf.unpack %words
// CHECK-NEXT: opf.reshape {{.*}} -> tensor<8x2x4xui8>
// CHECK-NEXT: opf.transpose
func.func @interleaved(%x: !x, %words: !words) -> !x {
  %shifts = arith.constant dense<[0, 16, 4, 20, 8, 24, 12, 28]> : tensor<8xi32>
  %mask = arith.constant dense<15> : tensor<i32>
  %0 = opf.shift_right %words, %shifts : (!words, tensor<8xi32>) -> !wide
  %1 = opf.and %0, %mask : (!wide, tensor<i32>) -> !wide
  %2 = opf.cast %1 : (!wide) -> !w
  %3 = opf.matmul %x, %2 : (!x, !w) -> !x
  return %3 : !x
}

// CHECK-LABEL: @halves
// CHECK:     opf.unpack
// CHECK-NOT: opf.concat
func.func @halves(%x: !x, %pairs: tensor<8x4xui8>) -> !x {
  %mask = arith.constant dense<15> : tensor<ui8>
  %four = arith.constant dense<4> : tensor<ui8>
  %low = opf.and %pairs, %mask : (tensor<8x4xui8>, tensor<ui8>) -> tensor<8x4xui8>
  %high = opf.shift_right %pairs, %four : (tensor<8x4xui8>, tensor<ui8>) -> tensor<8x4xui8>
  %0 = opf.concat %high, %low {axis = 1} : (tensor<8x4xui8>, tensor<8x4xui8>) -> tensor<8x8xui8>
  %1 = opf.cast %0 : (tensor<8x8xui8>) -> !w
  %2 = opf.matmul %x, %1 : (!x, !w) -> !x
  return %2 : !x
}

// The high half keeps its sign, and the low one has none.
// CHECK-LABEL: @unlike_halves
// CHECK-NOT: opf.unpack
func.func @unlike_halves(%x: !x, %pairs: tensor<8x4xi8>) -> !x {
  %mask = arith.constant dense<15> : tensor<i8>
  %four = arith.constant dense<4> : tensor<i8>
  %low = opf.and %pairs, %mask : (tensor<8x4xi8>, tensor<i8>) -> tensor<8x4xi8>
  %high = opf.shift_right %pairs, %four : (tensor<8x4xi8>, tensor<i8>) -> tensor<8x4xi8>
  %0 = opf.concat %low, %high {axis = 1} : (tensor<8x4xi8>, tensor<8x4xi8>) -> tensor<8x8xi8>
  %1 = opf.cast %0 : (tensor<8x8xi8>) -> !w
  %2 = opf.matmul %x, %1 : (!x, !w) -> !x
  return %2 : !x
}

// The difference may wrap, so it is the code.
// CHECK-LABEL: @wraps
// CHECK:      %[[CODES:.*]] = opf.sub %q, %zero
// CHECK-NEXT: opf.dequantize %[[CODES]], %scale {block
func.func @wraps(%x: !x, %q: tensor<8x8xi8>, %zero: tensor<8xi8>, %scale: tensor<8xbf16>) -> !x {
  %0 = opf.sub %q, %zero : (tensor<8x8xi8>, tensor<8xi8>) -> tensor<8x8xi8>
  %1 = opf.cast %0 : (tensor<8x8xi8>) -> !w
  %2 = opf.mul %1, %scale : (!w, tensor<8xbf16>) -> !w
  %3 = opf.matmul %x, %2 : (!x, !w) -> !x
  return %3 : !x
}

// CHECK-LABEL: @no_product
// CHECK-NOT: opf.dequantize
func.func @no_product(%q: tensor<8x8xi8>, %scale: tensor<8xbf16>) -> !w {
  %0 = opf.cast %q : (tensor<8x8xi8>) -> !w
  %1 = opf.mul %0, %scale : (!w, tensor<8xbf16>) -> !w
  return %1 : !w
}

// CHECK-LABEL: @table
// CHECK-NEXT: arith.constant dense<[0.000000e+00, 1.000000e+00, 4.000000e+00]>
// CHECK-NEXT: opf.take
func.func @table(%codes: tensor<8xui8>) -> tensor<8xf32> {
  %0 = opf.iota {axis = 0} : () -> tensor<3xf32>
  %1 = opf.mul %0, %0 : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
  %2 = opf.take %1, %codes {axis = 0} : (tensor<3xf32>, tensor<8xui8>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// CHECK-LABEL: @groups
// CHECK-NEXT: %[[GROUPS:.*]] = opf.reshape %x
// CHECK-NEXT: opf.cast %[[GROUPS]]
func.func @groups(%x: !x) -> tensor<4x2xf32> {
  %0 = opf.cast %x : (!x) -> tensor<4x8xf32>
  %1 = opf.reshape %0 : (tensor<4x8xf32>) -> tensor<4x2x4xf32>
  %2 = opf.reduce %1 {kind = "max", axes = [2]} : (tensor<4x2x4xf32>) -> tensor<4x2xf32>
  return %2 : tensor<4x2xf32>
}
