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
