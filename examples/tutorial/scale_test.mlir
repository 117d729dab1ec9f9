// RUN: opfuse-opt %s --rules %S/scale.rules --check-each | filecheck %s
!m = tensor<8x8xf32>

// CHECK-LABEL: @by_row
// CHECK-NEXT: %[[PRODUCT:.*]] = opf.matmul %x, %w
// CHECK-NEXT: opf.mul %[[PRODUCT]], %scale
func.func @by_row(%x: !m, %w: !m, %scale: tensor<8x1xf32>) -> !m {
  %0 = opf.mul %x, %scale : (!m, tensor<8x1xf32>) -> !m
  %1 = opf.matmul %0, %w : (!m, !m) -> !m
  return %1 : !m
}

// CHECK-LABEL: @by_column_stays
// CHECK-NEXT: opf.mul %x, %scale
func.func @by_column_stays(%x: !m, %w: !m, %scale: tensor<8xf32>) -> !m {
  %0 = opf.mul %x, %scale : (!m, tensor<8xf32>) -> !m
  %1 = opf.matmul %0, %w : (!m, !m) -> !m
  return %1 : !m
}
