// RUN: opfuse-opt %s -p route-experts,dce --check-each | filecheck %s
// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s --check-prefix FUSED

!ids = tensor<6xi32>
!rows = tensor<6x4xf32>
!stack = tensor<3x4x4xf32>

// The put becomes a gather, and the first gather rides in the product.
// CHECK-LABEL: @sorted_and_unsorted
// CHECK: %{{.*}}, %[[ORDER:.*]], %[[INVERSE:.*]], %[[OFFSETS:.*]] = kernel.counting_sort %ids {groups = 3 : i64}
// CHECK-NEXT: %[[ROWS:.*]] = opf.take %x, %[[ORDER]]
// CHECK-NEXT: %[[Y:.*]] = opf.grouped_matmul %[[ROWS]], %w, %[[OFFSETS]]
// CHECK-NEXT: opf.take %[[Y]], %[[INVERSE]]
// FUSED-LABEL: @sorted_and_unsorted
// FUSED: kernel.counting_sort
// FUSED-NEXT: kernel.gemm %x, %w, {{.*}} {grouped
func.func @sorted_and_unsorted(%ids: !ids, %x: !rows, %w: !stack) -> !rows {
  %0, %1 = opf.sort %ids {axis = 0} : (!ids) -> (!ids, !ids)
  %2 = opf.iota {axis = 0} : () -> tensor<4x1xi32>
  %3 = opf.compare %ids, %2 {predicate = "lt"} : (!ids, tensor<4x1xi32>) -> tensor<4x6xi1>
  %4 = opf.cast %3 : (tensor<4x6xi1>) -> tensor<4x6xi32>
  %5 = opf.reduce %4 {kind = "sum", axes = [1]} : (tensor<4x6xi32>) -> tensor<4xi32>
  %6 = opf.take %x, %1 {axis = 0} : (!rows, !ids) -> !rows
  %7 = opf.grouped_matmul %6, %w, %5 : (!rows, !stack, tensor<4xi32>) -> !rows
  %8 = opf.put %x, %1, %7 {axis = 0} : (!rows, !ids, !rows) -> !rows
  return %8 : !rows
}

// CHECK-LABEL: @other_ids_are_counted
// CHECK: opf.sort
// CHECK-NOT: kernel.counting_sort
// FUSED-LABEL: @other_ids_are_counted
func.func @other_ids_are_counted(%ids: !ids, %others: !ids, %x: !rows, %w: !stack) -> !rows {
  %0, %1 = opf.sort %ids {axis = 0} : (!ids) -> (!ids, !ids)
  %2 = opf.iota {axis = 0} : () -> tensor<4x1xi32>
  %3 = opf.compare %others, %2 {predicate = "lt"} : (!ids, tensor<4x1xi32>) -> tensor<4x6xi1>
  %4 = opf.cast %3 : (tensor<4x6xi1>) -> tensor<4x6xi32>
  %5 = opf.reduce %4 {kind = "sum", axes = [1]} : (tensor<4x6xi32>) -> tensor<4xi32>
  %6 = opf.take %x, %1 {axis = 0} : (!rows, !ids) -> !rows
  %7 = opf.grouped_matmul %6, %w, %5 : (!rows, !stack, tensor<4xi32>) -> !rows
  return %7 : !rows
}

// CHECK-LABEL: @descending
// CHECK: opf.sort
// CHECK-NOT: kernel.counting_sort
func.func @descending(%ids: !ids, %x: !rows, %w: !stack) -> !rows {
  %0, %1 = opf.sort %ids {axis = 0, descending} : (!ids) -> (!ids, !ids)
  %2 = opf.iota {axis = 0} : () -> tensor<4x1xi32>
  %3 = opf.compare %ids, %2 {predicate = "lt"} : (!ids, tensor<4x1xi32>) -> tensor<4x6xi1>
  %4 = opf.cast %3 : (tensor<4x6xi1>) -> tensor<4x6xi32>
  %5 = opf.reduce %4 {kind = "sum", axes = [1]} : (tensor<4x6xi32>) -> tensor<4xi32>
  %6 = opf.take %x, %1 {axis = 0} : (!rows, !ids) -> !rows
  %7 = opf.grouped_matmul %6, %w, %5 : (!rows, !stack, tensor<4xi32>) -> !rows
  return %7 : !rows
}

// CHECK-LABEL: @weights_for_each_row
// CHECK: kernel.counting_sort
// CHECK-NOT: opf.take %w
// CHECK: opf.grouped_matmul {{.*}}, %w,
func.func @weights_for_each_row(%scores: tensor<6x3xf32>, %x: tensor<6x1x4xf32>, %w: !stack) -> tensor<6x1x4xf32> {
  %ids = opf.reduce %scores {kind = "argmax", axes = [1]} : (tensor<6x3xf32>) -> !ids
  %0 = opf.take %w, %ids {axis = 0} : (!stack, !ids) -> tensor<6x4x4xf32>
  %1 = opf.matmul %x, %0 : (tensor<6x1x4xf32>, tensor<6x4x4xf32>) -> tensor<6x1x4xf32>
  return %1 : tensor<6x1x4xf32>
}

// An id out of range picks zeros, which keep a NaN of x. A row of no group would not.
// CHECK-LABEL: @any_ids
// CHECK-NOT: kernel.counting_sort
// CHECK: opf.matmul
func.func @any_ids(%ids: !ids, %x: tensor<6x1x4xf32>, %w: !stack) -> tensor<6x1x4xf32> {
  %0 = opf.take %w, %ids {axis = 0} : (!stack, !ids) -> tensor<6x4x4xf32>
  %1 = opf.matmul %x, %0 : (tensor<6x1x4xf32>, tensor<6x4x4xf32>) -> tensor<6x1x4xf32>
  return %1 : tensor<6x1x4xf32>
}

// FUSED-LABEL: @gathered_columns
// FUSED: %[[ROWS:.*]] = kernel.map
// FUSED: kernel.gemm %[[ROWS]], %w, %offsets {grouped}
func.func @gathered_columns(%ids: tensor<4xi32>, %x: !rows, %w: !stack, %offsets: tensor<4xi32>) -> !rows {
  %0 = opf.take %x, %ids {axis = 1} : (!rows, tensor<4xi32>) -> !rows
  %1 = opf.grouped_matmul %0, %w, %offsets : (!rows, !stack, tensor<4xi32>) -> !rows
  return %1 : !rows
}
