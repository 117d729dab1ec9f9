// RUN: opfuse-opt %s --rules %S/Inputs/language.rules | filecheck %s
// RUN: opfuse-opt %s --rules %S/Inputs/language.rules --remarks 2>&1 >/dev/null | filecheck %s --check-prefix=WHY

!t = tensor<4xf32>

// CHECK-LABEL: @alternatives
// CHECK-NEXT: opf.abs %x
// WHY: language.mlir:[[# @LINE + 4]]:3: remark: 'opf.sqrt' was rewritten [root_of_square]
func.func @alternatives(%x: !t) -> !t {
  %two = arith.constant dense<2.0> : !t
  %0 = opf.pow %x, %two : (!t, !t) -> !t
  %1 = opf.sqrt %0 : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @optional_step
// CHECK-NEXT: opf.cos %x
// CHECK-NEXT: return
func.func @optional_step(%x: !t) -> !t {
  %0 = opf.neg %x : (!t) -> !t
  %1 = opf.abs %0 : (!t) -> !t
  %2 = opf.cos %1 : (!t) -> !t
  return %2 : !t
}

// CHECK-LABEL: @constants
// CHECK-NEXT: %[[HALF:.*]] = arith.constant dense<5.000000e-01> : tensor<f32>
// CHECK-NEXT: opf.mul %x, %[[HALF]]
func.func @constants(%x: !t) -> !t {
  %two = arith.constant dense<2.0> : !t
  %0 = opf.div %x, %two : (!t, !t) -> !t
  return %0 : !t
}

// CHECK-LABEL: @attributes
// CHECK: opf.sigmoid
// CHECK: opf.gelu %x :
func.func @attributes(%x: !t) -> (!t, !t) {
  %0 = opf.gelu %x {approximate = "tanh"} : (!t) -> !t
  %1 = opf.gelu %x : (!t) -> !t
  return %0, %1 : !t, !t
}

// CHECK-LABEL: @near_misses
// CHECK: opf.log
// CHECK: opf.sqrt
// CHECK: opf.div
// WHY: remark: 'opf.log' was not rewritten: the exp is needed anyway [only_if_unshared]
// WHY: remark: 'opf.sqrt' was not rewritten: 'x' ({{.*}}) would have to be two different values [root_of_square]
// WHY: remark: 'opf.div' was not rewritten: 'is_float(x) and is_splat(c) and value(c) == 2' does not hold [halve]
// WHY: remark: 'opf.cos' was not rewritten: expected 'abs' ({{.*}}language.rules:10:22), found 'opf.div' [optional_step]
func.func @near_misses(%x: !t) -> (!t, !t) {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.log %0 : (!t) -> !t
  %2 = opf.mul %1, %x : (!t, !t) -> !t
  %3 = opf.sqrt %2 : (!t) -> !t
  %4 = opf.div %3, %x : (!t, !t) -> !t
  %5 = opf.cos %4 : (!t) -> !t
  return %0, %5 : !t, !t
}
