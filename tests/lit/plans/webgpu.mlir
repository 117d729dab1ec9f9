// RUN: opfuse-opt %s --split-input-file --target webgpu --emit plan | filecheck %s
// RUN: opfuse-opt %s --split-input-file --target metal --emit wgsl | filecheck %s --check-prefix WGSL

// Short rows are scanned in one dispatch.
// CHECK:      plan @short_rows target=webgpu
// CHECK:      step scan_cumsum
// CHECK-NEXT:   launch scan_cumsum grid=8
// CHECK-NEXT:     variant {{.*}}ACROSS=false{{.*}}TOTALS=false, CARRIED=false
// CHECK-NEXT:     buffers %x, result0
// CHECK-NEXT: return
// WGSL:       // scan_cumsum
// WGSL:       @compute @workgroup_size(THREADS)
// WGSL:       fn accumulate(a: Sum, b: Sum) -> Sum {
// WGSL-NEXT:    return a + b;
func.func @short_rows(%x: tensor<8x2000xi32>) -> tensor<8x2000xi32> {
  %y = opf.cumsum %x {axis = 1} : (tensor<8x2000xi32>) -> tensor<8x2000xi32>
  return %y : tensor<8x2000xi32>
}

// -----

// A long row takes reduce-then-scan, in which no workgroup waits for another.
// CHECK:      plan @long_row
// CHECK:        launch scan_cumsum_totals
// CHECK:        launch scan_cumsum_carries grid=1
// CHECK:        launch scan_cumsum grid
// CHECK-NEXT:     variant {{.*}}CARRIED=true
func.func @long_row(%x: tensor<16777216xf32>) -> tensor<16777216xf32> {
  %y = opf.cumsum %x : (tensor<16777216xf32>) -> tensor<16777216xf32>
  return %y : tensor<16777216xf32>
}

// -----

// Columns are read in vectors that cross them.
// CHECK:      plan @columns
// CHECK:        launch scan_cumsum grid
// CHECK-NEXT:     variant {{.*}}ACROSS=true{{.*}}CARRIED=false
func.func @columns(%x: tensor<4096x4096xf32>) -> tensor<4096x4096xf32> {
  %y = opf.cumsum %x {axis = 0} : (tensor<4096x4096xf32>) -> tensor<4096x4096xf32>
  return %y : tensor<4096x4096xf32>
}

// -----

// A product goes by its number of rows.
// CHECK:      plan @products
// CHECK:        launch gemm_thin
// CHECK:        launch gemm_tiles
// CHECK-NEXT:     variant {{.*}}A_PANELS=2, B_PANELS=2
func.func @products(%x: tensor<1x4096xf32>, %w: tensor<4096x4096xf32>) -> (tensor<1x4096xf32>, tensor<4096x4096xf32>) {
  %a = opf.matmul %x, %w : (tensor<1x4096xf32>, tensor<4096x4096xf32>) -> tensor<1x4096xf32>
  %b = opf.matmul %w, %w : (tensor<4096x4096xf32>, tensor<4096x4096xf32>) -> tensor<4096x4096xf32>
  return %a, %b : tensor<1x4096xf32>, tensor<4096x4096xf32>
}
