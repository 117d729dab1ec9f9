// RUN: opfuse-opt %s -p cse,dce --check-each | filecheck %s

!t = tensor<4xf32>

// CHECK-LABEL: @equal_ops
// CHECK-NEXT: %[[E:.*]] = opf.exp %x
// CHECK-NEXT: return %[[E]], %[[E]]
func.func @equal_ops(%x: !t) -> (!t, !t) {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.exp %x : (!t) -> !t
  %unread = opf.neg %1 : (!t) -> !t
  return %0, %1 : !t, !t
}

// CHECK-LABEL: @unread_result_of_a_kernel
// CHECK-NEXT: %{{[0-9]+}} = kernel.map %x :
// CHECK-NOT: opf.add
func.func @unread_result_of_a_kernel(%x: !t, %y: !t) -> !t {
  %0, %1 = kernel.map %x, %y : (!t, !t) -> (!t, !t) body(%a: f32, %b: f32) {
    %2 = opf.neg %a : (f32) -> f32
    %3 = opf.add %2, %b : (f32, f32) -> f32
    kernel.yield %2, %3 : f32, f32
  }
  return %0 : !t
}

// Kept apart: the kernels differ only in the type that they round to.
// CHECK-LABEL: @different_roundings
// CHECK: (f32) -> f16
// CHECK: (f32) -> bf16
func.func @different_roundings(%x: !t) -> (!t, !t) {
  %0 = kernel.map %x : (!t) -> !t body(%a: f32) {
    %2 = opf.cast %a : (f32) -> f16
    %3 = opf.cast %2 : (f16) -> f32
    kernel.yield %3 : f32
  }
  %1 = kernel.map %x : (!t) -> !t body(%a: f32) {
    %2 = opf.cast %a : (f32) -> bf16
    %3 = opf.cast %2 : (bf16) -> f32
    kernel.yield %3 : f32
  }
  return %0, %1 : !t, !t
}

// Kept: the caller sees the update.
// CHECK-LABEL: @unread_update_of_a_donated_argument
// CHECK-NEXT: opf.put
func.func @unread_update_of_a_donated_argument(%cache: !t {opf.donate}, %at: tensor<4xi32>, %new: !t) {
  %0 = opf.put %cache, %at, %new {axis = 0} : (!t, tensor<4xi32>, !t) -> !t
  return
}
