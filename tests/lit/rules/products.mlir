// RUN: opfuse-opt %s --rules %S/Inputs/products.rules --check-each | filecheck %s
// RUN: opfuse-opt %s --rules %S/Inputs/products.rules --remarks 2>&1 >/dev/null | filecheck %s --check-prefix=WHY

// CHECK-LABEL: @flattened
// CHECK: %[[PRODUCT:.*]] = opf.matmul %x, %w
// CHECK-NEXT: opf.add %[[PRODUCT]], %bias
// CHECK-NOT: opf.reshape
// CHECK: opf.max
// WHY: products.mlir:[[# @LINE + 10]]:3: remark: 'opf.relu' was rewritten [bias_relu]
func.func @flattened(%x: tensor<?x?x8xf32>, %w: tensor<8x4xf32>, %bias: tensor<4xf32>) -> tensor<?x?x4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %b = tensor.dim %x, %c0 : tensor<?x?x8xf32>
  %t = tensor.dim %x, %c1 : tensor<?x?x8xf32>
  %0 = opf.reshape %x : (tensor<?x?x8xf32>) -> tensor<?x8xf32>
  %1 = opf.matmul %0, %w : (tensor<?x8xf32>, tensor<8x4xf32>) -> tensor<?x4xf32>
  %2 = opf.add %1, %bias : (tensor<?x4xf32>, tensor<4xf32>) -> tensor<?x4xf32>
  %3 = opf.reshape %2, %b, %t : (tensor<?x4xf32>, index, index) -> tensor<?x?x4xf32>
  %4 = opf.relu %3 : (tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
  return %4 : tensor<?x?x4xf32>
}

// A reshape of the columns is part of the program's meaning.
// CHECK-LABEL: @heads
// CHECK: opf.reshape
// CHECK: opf.relu
// WHY: products.mlir:[[# @LINE + 5]]:3: remark: 'opf.relu' was not rewritten: expected 'matmul' ({{.*}}:2:25), found 'opf.reshape'
func.func @heads(%x: tensor<6x8xf32>, %w: tensor<8x4xf32>, %bias: tensor<2xf32>) -> tensor<6x2x2xf32> {
  %0 = opf.matmul %x, %w : (tensor<6x8xf32>, tensor<8x4xf32>) -> tensor<6x4xf32>
  %1 = opf.reshape %0 : (tensor<6x4xf32>) -> tensor<6x2x2xf32>
  %2 = opf.add %1, %bias : (tensor<6x2x2xf32>, tensor<2xf32>) -> tensor<6x2x2xf32>
  %3 = opf.relu %2 : (tensor<6x2x2xf32>) -> tensor<6x2x2xf32>
  return %3 : tensor<6x2x2xf32>
}

// Too little of `deep` matches for a remark at either neg, so only the nearer one is named.
// WHY-NEXT: products.rules:7:6: remark: the rule 'deep' never fired; its nearest miss is the 'opf.neg' at {{.*}}products.mlir:[[# @LINE + 5]]:3: expected 'exp' ({{.*}}:8:24), found 'opf.neg'
// WHY-NEXT: products.rules:12:6: remark: the rule 'absent' never fired; no op was left for its last line, 'sin' or 'cos', to match
func.func @misses(%x: tensor<f32>) -> tensor<f32> {
  %0 = opf.neg %x : (tensor<f32>) -> tensor<f32>
  %1 = opf.abs %0 : (tensor<f32>) -> tensor<f32>
  %2 = opf.neg %1 : (tensor<f32>) -> tensor<f32>
  return %2 : tensor<f32>
}
