// RUN: opfuse-opt %s -p route-scan --check-each | filecheck %s
// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s --check-prefix FUSED
// RUN: opfuse-opt %s -p to-webgpu | filecheck %s --check-prefix SPLIT

!t = tensor<?x9xf32>

// CHECK-LABEL: @scans
// CHECK-NEXT: kernel.scan %x {axis = 0 : i64, reverse}
// CHECK: kernel.running %x_1 {kind = "sum", exclusive}
// CHECK: opf.reshape %x
// CHECK: kernel.convert
// CHECK-NEXT: kernel.running {{.*}} {kind = "prod"} : (f64) -> f64
func.func @scans(%x: !t) -> (!t, tensor<?xf64>) {
  %0 = opf.cumsum %x {axis = 0, exclusive, reverse} : (!t) -> !t
  %1 = opf.cumprod %x : (!t) -> tensor<?xf64>
  return %0, %1 : !t, tensor<?xf64>
}

// CHECK-LABEL: @extremes
// CHECK-NEXT: kernel.scan %x {axis = 1 : i64} : ({{.*}}) -> (tensor<?x9xf32>, tensor<?x9xi64>)
// CHECK: kernel.running {{.*}} {kind = "max"} : (f32) -> f32
// CHECK-NEXT: kernel.running {{.*}} {kind = "argmax"} : (f32) -> i64
// CHECK-NOT: kernel.scan
// SPLIT-LABEL: @extremes
// SPLIT: kernel = @scan
// SPLIT: launch.run %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %indices {kernel = @scan
func.func @extremes(%x: !t) -> (!t, tensor<?x9xi64>) {
  %values, %indices = opf.cummax %x {axis = 1} : (!t) -> (!t, tensor<?x9xi64>)
  return %values, %indices : !t, tensor<?x9xi64>
}

// CHECK-LABEL: @unread_indices_are_left_out
// CHECK: kernel.running {{.*}} {kind = "min"}
// CHECK-NOT: argmin
func.func @unread_indices_are_left_out(%x: !t) -> !t {
  %values, %indices = opf.cummin %x {axis = 0, reverse} : (!t) -> (!t, tensor<?x9xi32>)
  return %values : !t
}

// CHECK-LABEL: @topk
// CHECK-NEXT: kernel.sort %x {axis = -1 : i64, descending, k = 2 : i64}
func.func @topk(%x: !t) -> tensor<?x2xi32> {
  %values, %indices = opf.topk %x {k = 2} : (!t) -> (tensor<?x2xf32>, tensor<?x2xi32>)
  return %indices : tensor<?x2xi32>
}

// CHECK-LABEL: @a_sum_is_no_scan
// CHECK-NEXT: opf.reduce
func.func @a_sum_is_no_scan(%x: !t) -> tensor<?xf32> {
  %0 = opf.reduce %x {kind = "sum", axes = [1]} : (!t) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}

// FUSED-LABEL: @before_and_after
// FUSED-NEXT: kernel.scan
// FUSED: opf.exp
// FUSED-NEXT: kernel.running
// FUSED-NEXT: opf.mul
// FUSED-NEXT: kernel.yield
// FUSED-NEXT: }
// FUSED-NEXT: return
func.func @before_and_after(%x: !t, %s: tensor<9xf32>) -> !t {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.cumsum %0 {axis = 1} : (!t) -> !t
  %2 = opf.mul %1, %s : (!t, tensor<9xf32>) -> !t
  return %2 : !t
}

// FUSED-LABEL: @two_scans_stay_two
// FUSED: kernel.scan
// FUSED: kernel.scan
func.func @two_scans_stay_two(%x: !t) -> !t {
  %0 = opf.cumsum %x {axis = 1} : (!t) -> !t
  %1 = opf.cumsum %0 {axis = 1} : (!t) -> !t
  return %1 : !t
}

// FUSED-LABEL: @only_short_sorts_are_scans
// FUSED-NEXT: kernel.scan %x {axis = 1 : i64}
// FUSED: kernel.sorted {{.*}} {kind = "argsort", descending} : (f32) -> i64
// FUSED: kernel.sort %x {axis = 0 : i64}
// FUSED: kernel.sort %long
// SPLIT-LABEL: @only_short_sorts_are_scans
// SPLIT-NOT: kernel = @map
// SPLIT-COUNT-3: kernel = @sort
// SPLIT-NOT: launch.run
func.func @only_short_sorts_are_scans(%x: !t, %long: tensor<513xf32>) -> (tensor<?x9xi32>, !t, tensor<513xf32>) {
  %0, %order = opf.sort %x {axis = 1, descending} : (!t) -> (!t, tensor<?x9xi32>)
  %1, %2 = opf.sort %x {axis = 0} : (!t) -> (!t, tensor<?x9xi32>)
  %3, %4 = opf.sort %long {axis = 0} : (tensor<513xf32>) -> (tensor<513xf32>, tensor<513xi32>)
  return %order, %1, %3 : tensor<?x9xi32>, !t, tensor<513xf32>
}

// FUSED-LABEL: @around_a_transposed_sort
// FUSED: opf.transpose %x
// FUSED-NEXT: kernel.scan {{.*}} {axis = 0 : i64}
// FUSED: opf.tanh
// FUSED-NEXT: kernel.sorted
// FUSED-NEXT: opf.exp
// FUSED-NEXT: kernel.yield
// FUSED-NEXT: }
// FUSED-NEXT: return
// SPLIT-LABEL: @around_a_transposed_sort
// SPLIT: kernel = @map
// SPLIT: kernel = @sort
// SPLIT: kernel = @map
func.func @around_a_transposed_sort(%x: !t) -> tensor<9x?xf32> {
  %0 = opf.tanh %x : (!t) -> !t
  %1, %2 = opf.sort %0 {axis = 1} : (!t) -> (!t, tensor<?x9xi32>)
  %3 = opf.transpose %1 {perm = [1, 0]} : (!t) -> tensor<9x?xf32>
  %4 = opf.exp %3 : (tensor<9x?xf32>) -> tensor<9x?xf32>
  return %4 : tensor<9x?xf32>
}

// FUSED-LABEL: @a_scan_that_is_read_both_ways_stays
// FUSED-NEXT: kernel.scan %x {axis = 1 : i64}
// FUSED: opf.transpose
func.func @a_scan_that_is_read_both_ways_stays(%x: !t) -> (!t, tensor<9x?xf32>) {
  %0 = opf.cumsum %x {axis = 1} : (!t) -> !t
  %1 = opf.transpose %0 {perm = [1, 0]} : (!t) -> tensor<9x?xf32>
  return %0, %1 : !t, tensor<9x?xf32>
}

// FUSED-LABEL: @rows_of_one
// FUSED-NOT: kernel.{{scan|sort}}
// FUSED: return
func.func @rows_of_one(%x: tensor<?x1xf32>) -> (tensor<?x1xf32>, tensor<?x1xi32>, tensor<?x1xi32>) {
  %0 = opf.cumsum %x {axis = 1} : (tensor<?x1xf32>) -> tensor<?x1xf32>
  %1, %latest = opf.cummin %0 {axis = 1} : (tensor<?x1xf32>) -> (tensor<?x1xf32>, tensor<?x1xi32>)
  %2, %best = opf.topk %1 {k = 1} : (tensor<?x1xf32>) -> (tensor<?x1xf32>, tensor<?x1xi32>)
  return %2, %latest, %best : tensor<?x1xf32>, tensor<?x1xi32>, tensor<?x1xi32>
}

// FUSED-LABEL: @an_exclusive_scan_of_one_stays
// FUSED-NEXT: kernel.scan
func.func @an_exclusive_scan_of_one_stays(%x: tensor<?x1xf32>) -> tensor<?x1xf32> {
  %0 = opf.cumsum %x {axis = 1, exclusive} : (tensor<?x1xf32>) -> tensor<?x1xf32>
  return %0 : tensor<?x1xf32>
}
