// RUN: opfuse-opt %s -p route-scan --check-each | filecheck %s

!t = tensor<?x9xf32>

// CHECK-LABEL: @scans
// CHECK-NEXT: kernel.scan %x {axis = 0 : i64, exclusive, reverse, kind = "sum"}
// CHECK-NEXT: kernel.scan %x {kind = "prod"} : (tensor<?x9xf32>) -> tensor<?xf64>
func.func @scans(%x: !t) -> (!t, tensor<?xf64>) {
  %0 = opf.cumsum %x {axis = 0, exclusive, reverse} : (!t) -> !t
  %1 = opf.cumprod %x : (!t) -> tensor<?xf64>
  return %0, %1 : !t, tensor<?xf64>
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
