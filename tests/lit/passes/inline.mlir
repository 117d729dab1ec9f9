// RUN: opfuse-opt %s -p inline -split-input-file -verify-diagnostics --check-each | filecheck %s

// CHECK-NOT: @square
// CHECK-LABEL: func.func @fourth
// CHECK-LABEL: func.func @main
// CHECK-NEXT: %[[A:.*]] = opf.mul %x, %x
// CHECK-NEXT: %[[B:.*]] = opf.mul %[[A]], %[[A]]
// CHECK-NEXT: return %[[B]]
func.func private @square(%v: tensor<4xf32>) -> tensor<4xf32> {
  %0 = opf.mul %v, %v : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
func.func @fourth(%v: tensor<4xf32>) -> tensor<4xf32> {
  %0 = func.call @square(%v) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = func.call @square(%0) : (tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = func.call @fourth(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// expected-error @+1 {{calls itself: @forever -> @forever}}
func.func @forever() {
  func.call @forever() : () -> ()
  return
}
