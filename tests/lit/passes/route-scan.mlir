// RUN: opfuse-opt %s -p route-scan --check-each | filecheck %s
// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s --check-prefix FUSED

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
// CHECK-NEXT: kernel.scan %x {axis = 1 : i64} : ({{.*}}) -> (tensor<?x9xf32>, tensor<?x9xi1>)
// CHECK: kernel.running {{.*}} {kind = "max"} : (f32) -> f32
// CHECK: kernel.scan
// CHECK: kernel.index {axis = 1 : i64}
// CHECK: kernel.running {{.*}} {kind = "max"} : (i64) -> i64
func.func @extremes(%x: !t) -> (!t, tensor<?x9xi64>) {
  %values, %indices = opf.cummax %x {axis = 1} : (!t) -> (!t, tensor<?x9xi64>)
  return %values, %indices : !t, tensor<?x9xi64>
}

// CHECK-LABEL: @unread_indices_need_no_scan
// CHECK: kernel.running {{.*}} {kind = "min"}
// CHECK-NOT: kernel.scan
func.func @unread_indices_need_no_scan(%x: !t) -> !t {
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
