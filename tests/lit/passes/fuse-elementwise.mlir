// RUN: opfuse-opt %s -p fuse-elementwise --check-each | filecheck %s

!t = tensor<?x4xf32>

// CHECK-LABEL: @chain
// CHECK-NEXT: kernel.map %x, %y :
// CHECK-NEXT: body(%{{.*}}: f32, %{{.*}}: f32) {
// CHECK-NEXT:   opf.exp
// CHECK-NEXT:   opf.mul
// CHECK-NEXT:   kernel.yield
func.func @chain(%x: !t, %y: tensor<4xf32>) -> !t {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.mul %0, %y : (!t, tensor<4xf32>) -> !t
  return %1 : !t
}

// CHECK-LABEL: @softmax_then_more
// CHECK-NEXT: kernel.reduce %x {axes = [1 : i64]} :
// CHECK:        kernel.fold %{{.*}} {kind = "max"}
// CHECK:        kernel.fold %{{.*}} {kind = "sum"}
// CHECK:        opf.log %{{.*}} : (f32) -> f32
func.func @softmax_then_more(%x: !t) -> !t {
  %0 = opf.softmax %x {axis = -1} : (!t) -> !t
  %1 = opf.log %0 : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @gather
// CHECK: kernel.map
// CHECK:   kernel.index
// CHECK:   kernel.load %{{.*}} : (tensor<?x4xf32>, i64, i64) -> f32
func.func @gather(%table: !t, %ids: tensor<?xi32>) -> !t {
  %0 = opf.take %table, %ids {axis = 0} : (!t, tensor<?xi32>) -> !t
  return %0 : !t
}

// CHECK-LABEL: @add_then_norm
// CHECK-NOT: kernel.map
// CHECK: %[[NORMED:.*]], %[[SUM:.*]] = kernel.reduce %x, %y, %weight {axes
// CHECK: return %[[NORMED]], %[[SUM]]
func.func @add_then_norm(%x: !t, %y: !t, %weight: tensor<4xf32>) -> (!t, !t) {
  %0 = opf.add %x, %y : (!t, !t) -> !t
  %1 = opf.rms_norm %0, %weight {eps = 0.5} : (!t, tensor<4xf32>) -> !t
  return %1, %0 : !t, !t
}

// CHECK-LABEL: @two_branches
// CHECK: kernel.map
// CHECK-NOT: kernel.map
func.func @two_branches(%x: !t, %y: !t) -> !t {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.tanh %y : (!t) -> !t
  %2 = opf.mul %0, %1 : (!t, !t) -> !t
  return %2 : !t
}

// Not merged: the map's result is stored anyway.
// CHECK-LABEL: @gathered_and_returned
// CHECK: kernel.map
// CHECK: kernel.map
func.func @gathered_and_returned(%x: !t, %ids: tensor<?xi32>) -> (!t, !t) {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.take %0, %ids {axis = 0} : (!t, tensor<?xi32>) -> !t
  return %0, %1 : !t, !t
}

// An index out of range still reads 0, and not exp(0).
// CHECK-LABEL: @before_a_gather
// CHECK: kernel.map
// CHECK:   opf.exp
// CHECK:   opf.select
// CHECK-NOT: kernel.map
func.func @before_a_gather(%x: !t, %ids: tensor<?xi32>) -> !t {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.take %0, %ids {axis = 0} : (!t, tensor<?xi32>) -> !t
  return %1 : !t
}

// Positions that depend on no tensor are computed at each load. Those of the point itself need no bounds check.
// CHECK-LABEL: @two_pads
// CHECK-NOT: -> tensor<6xi64>
// CHECK-NOT: opf.select
// CHECK: return
func.func @two_pads(%x: tensor<4x4xf32>) -> (tensor<6x4xf32>, tensor<4x6xf32>) {
  %one = arith.constant dense<1> : tensor<i64>
  %0 = opf.iota {axis = 0} : () -> tensor<6xi64>
  %at = opf.sub %0, %one : (tensor<6xi64>, tensor<i64>) -> tensor<6xi64>
  %1 = opf.take %x, %at {axis = 0} : (tensor<4x4xf32>, tensor<6xi64>) -> tensor<6x4xf32>
  %2 = opf.take %x, %at {axis = 1} : (tensor<4x4xf32>, tensor<6xi64>) -> tensor<4x6xf32>
  return %1, %2 : tensor<6x4xf32>, tensor<4x6xf32>
}

// Positions that are read from a tensor, and used twice, keep their kernel.
// CHECK-LABEL: @two_gathers
// CHECK: kernel.map %ids {{.*}}-> tensor<6xi64>
func.func @two_gathers(%x: tensor<4x4xf32>, %ids: tensor<6xi64>) -> (tensor<6x4xf32>, tensor<4x6xf32>) {
  %at = opf.neg %ids : (tensor<6xi64>) -> tensor<6xi64>
  %1 = opf.take %x, %at {axis = 0} : (tensor<4x4xf32>, tensor<6xi64>) -> tensor<6x4xf32>
  %2 = opf.take %x, %at {axis = 1} : (tensor<4x4xf32>, tensor<6xi64>) -> tensor<4x6xf32>
  return %1, %2 : tensor<6x4xf32>, tensor<4x6xf32>
}

// Not merged: a scatter has no value at the point.
// CHECK-LABEL: @after_a_scatter
// CHECK:   kernel.scatter
// CHECK: kernel.map
// CHECK:   opf.neg
func.func @after_a_scatter(%x: !t, %at: tensor<2xi32>, %rows: tensor<2x4xf32>) -> !t {
  %0 = opf.put %x, %at, %rows {axis = 0} : (!t, tensor<2xi32>, tensor<2x4xf32>) -> !t
  %1 = opf.neg %0 : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @views_need_no_kernel
// CHECK-NOT: kernel.
func.func @views_need_no_kernel(%x: !t) -> tensor<4x?xf32> {
  %0 = opf.transpose %x {perm = [1, 0]} : (!t) -> tensor<4x?xf32>
  return %0 : tensor<4x?xf32>
}

// Not merged: a row's sum stretches to any length, so y's need not be x's.
// CHECK-LABEL: @sum_beside_other_rows
// CHECK: kernel.reduce %x {
// CHECK: kernel.map
func.func @sum_beside_other_rows(%x: !t, %y: !t) -> !t {
  %0 = opf.reduce %x {kind = "sum", axes = [0], keepdims} : (!t) -> tensor<1x4xf32>
  %1 = opf.add %0, %y : (tensor<1x4xf32>, !t) -> !t
  return %1 : !t
}

// CHECK-LABEL: @sum_beside_its_own_rows
// CHECK: kernel.reduce %x, %y {
// CHECK-NOT: kernel.map
func.func @sum_beside_its_own_rows(%x: !t, %y: !t) -> !t {
  %0 = opf.mul %x, %y : (!t, !t) -> !t
  %1 = opf.reduce %0 {kind = "sum", axes = [0], keepdims} : (!t) -> tensor<1x4xf32>
  %2 = opf.div %y, %1 : (!t, tensor<1x4xf32>) -> !t
  return %2 : !t
}

// Not merged: only the types say that y has one row, and it is not one of x's.
// CHECK-LABEL: @one_row_by_its_type
// CHECK: kernel.reduce %x {
// CHECK: kernel.map
// CHECK: kernel.map
func.func @one_row_by_its_type(%x: !t, %y: !t) -> !t {
  %0 = opf.reduce %x {kind = "sum", axes = [0], keepdims} : (!t) -> tensor<1x4xf32>
  %1 = opf.add %0, %y : (tensor<1x4xf32>, !t) -> tensor<1x4xf32>
  %2 = opf.mul %1, %x : (tensor<1x4xf32>, !t) -> !t
  return %2 : !t
}

// Rows move within a donated pool in two kernels, so that the pool is not copied. Otherwise one will do.
// CHECK-LABEL: @moved_rows
// CHECK-COUNT-3: kernel.map
// CHECK-NOT:     kernel.map
!pool = tensor<64x8xf16>
func.func @moved_rows(%donated: !pool {opf.donate}, %kept: !pool, %from: tensor<2xi32>, %to: tensor<2xi32>) -> (!pool, !pool) {
  %0 = opf.take %donated, %from {axis = 0} : (!pool, tensor<2xi32>) -> tensor<2x8xf16>
  %1 = opf.put %donated, %to, %0 {axis = 0} : (!pool, tensor<2xi32>, tensor<2x8xf16>) -> !pool
  %2 = opf.take %kept, %from {axis = 0} : (!pool, tensor<2xi32>) -> tensor<2x8xf16>
  %3 = opf.put %kept, %to, %2 {axis = 0} : (!pool, tensor<2xi32>, tensor<2x8xf16>) -> !pool
  return %1, %3 : !pool, !pool
}

// An update of a slice writes each element once, and so takes in the work around it.
// CHECK-LABEL: @slice_update
// CHECK:       kernel.map
// CHECK:         opf.select
// CHECK:         opf.neg
// CHECK-NOT:   kernel.map
func.func @slice_update(%x: tensor<9x4xf32>, %rows: tensor<3x4xf32>) -> tensor<9x4xf32> {
  %two = arith.constant dense<2> : tensor<i64>
  %0 = opf.iota {axis = 0} : () -> tensor<3xi64>
  %1 = opf.mul %0, %two : (tensor<3xi64>, tensor<i64>) -> tensor<3xi64>
  %at = opf.add %1, %two : (tensor<3xi64>, tensor<i64>) -> tensor<3xi64>
  %2 = opf.put %x, %at, %rows {axis = 0} : (tensor<9x4xf32>, tensor<3xi64>, tensor<3x4xf32>) -> tensor<9x4xf32>
  %3 = opf.neg %2 : (tensor<9x4xf32>) -> tensor<9x4xf32>
  return %3 : tensor<9x4xf32>
}

// It stays a scatter where it can be done in place.
// CHECK-LABEL: @donated_slice_update
// CHECK:       kernel.scatter
func.func @donated_slice_update(%x: tensor<9x4xf32> {opf.donate}, %rows: tensor<3x4xf32>) -> tensor<9x4xf32> {
  %at = opf.iota {axis = 0} : () -> tensor<3xi64>
  %0 = opf.put %x, %at, %rows {axis = 0} : (tensor<9x4xf32>, tensor<3xi64>, tensor<3x4xf32>) -> tensor<9x4xf32>
  return %0 : tensor<9x4xf32>
}
