// RUN: opfuse-opt %s --split-input-file --emit plan -p '' | filecheck %s

// A reshape of a transposed view cannot be strided, so the call copies it.
// CHECK-LABEL: plan @copies
// CHECK:       step copy
// CHECK-NEXT:    launch copy
// CHECK:         buffers %x, result0
// CHECK-NEXT:  return result0: 4096xf32
func.func @copies(%x: tensor<64x64xf32>) -> tensor<4096xf32> {
  %0 = opf.transpose %x {perm = [1, 0]} : (tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = opf.reshape %0 : (tensor<64x64xf32>) -> tensor<4096xf32>
  return %1 : tensor<4096xf32>
}

// -----

// The third intermediate takes the memory of the first, which is dead by then.
// CHECK-LABEL: plan @reuses_scratch
// CHECK:       buffer scratch0: 256xf32 bytes=1024 offset=0
// CHECK-NEXT:  buffer scratch1: 256xf32 bytes=1024 offset=1024
// CHECK-NEXT:  buffer scratch2: 256xf32 bytes=1024 offset=0
// CHECK-NEXT:  buffer result0: 256xf32 bytes=1024
// CHECK-NEXT:  memory scratch=2048 workspace=0
// CHECK:       buffers %x, scratch0
// CHECK:       buffers scratch0, scratch1
// CHECK:       buffers scratch1, scratch2
// CHECK:       buffers scratch2, result0
!t = tensor<256xf32>
func.func @reuses_scratch(%x: !t) -> !t {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.neg %0 : (!t) -> !t
  %2 = opf.tanh %1 : (!t) -> !t
  %3 = opf.abs %2 : (!t) -> !t
  return %3 : !t
}

// -----

// A donated argument is updated in place, and an index is returned by value.
// CHECK-LABEL: plan @in_place
// CHECK-NEXT:  argument %x: 8xf32 donated
// CHECK-NEXT:  argument %n: index = 5
// CHECK-NEXT:  memory scratch=0 workspace=0
// CHECK:       buffers %x{{$}}
// CHECK-NEXT:  return %x: 8xf32, 5
// input: n=5
func.func @in_place(%x: tensor<?xf32> {opf.donate}, %n: index) -> (tensor<?xf32>, index) {
  %0 = opf.neg %x : (tensor<?xf32>) -> tensor<?xf32>
  return %0, %n : tensor<?xf32>, index
}

// -----

// Views of a buffer before and after it is updated stay apart, since either may be a copy.
// CHECK-LABEL: plan @views_of_two_versions
// CHECK:       step copy
// CHECK:       step map_put
// CHECK:       step copy
!t = tensor<4x8xf32>
func.func @views_of_two_versions(%x: !t {opf.donate}, %at: tensor<1xi32>, %row: tensor<1x8xf32>)
    -> (tensor<32xf32>, tensor<32xf32>) {
  %0 = opf.transpose %x {perm = [1, 0]} : (!t) -> tensor<8x4xf32>
  %1 = opf.reshape %0 : (tensor<8x4xf32>) -> tensor<32xf32>
  %old = opf.neg %1 : (tensor<32xf32>) -> tensor<32xf32>
  %y = opf.put %x, %at, %row {axis = 0} : (!t, tensor<1xi32>, tensor<1x8xf32>) -> !t
  %2 = opf.transpose %y {perm = [1, 0]} : (!t) -> tensor<8x4xf32>
  %3 = opf.reshape %2 : (tensor<8x4xf32>) -> tensor<32xf32>
  %new = opf.neg %3 : (tensor<32xf32>) -> tensor<32xf32>
  return %old, %new : tensor<32xf32>, tensor<32xf32>
}

// -----

// A put updates another kernel's result in place, unless that is read later.
// CHECK-LABEL: plan @updates_an_intermediate
// CHECK-NOT:   step copy
// CHECK:       step map_put
// CHECK:       step copy
// CHECK:       step map_put
!t = tensor<4x8xf32>
func.func @updates_an_intermediate(%x: !t, %at: tensor<1xi32>, %row: tensor<1x8xf32>) -> (!t, !t) {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.put %0, %at, %row {axis = 0} : (!t, tensor<1xi32>, tensor<1x8xf32>) -> !t
  %2 = opf.put %1, %at, %row {axis = 0} : (!t, tensor<1xi32>, tensor<1x8xf32>) -> !t
  return %1, %2 : !t, !t
}

// -----

// The target of a put is copied once, although its reshape cannot be strided.
// CHECK-LABEL: plan @updates_a_reshape
// CHECK:       step copy
// CHECK-NOT:   step copy
func.func @updates_a_reshape(%x: tensor<4x8xf32>, %at: tensor<3xi32>, %new: tensor<3xf32>) -> tensor<32xf32> {
  %0 = opf.transpose %x {perm = [1, 0]} : (tensor<4x8xf32>) -> tensor<8x4xf32>
  %1 = opf.reshape %0 : (tensor<8x4xf32>) -> tensor<32xf32>
  %2 = opf.put %1, %at, %new {axis = 0} : (tensor<32xf32>, tensor<3xi32>, tensor<3xf32>) -> tensor<32xf32>
  return %2 : tensor<32xf32>
}
