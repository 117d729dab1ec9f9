// RUN: opfuse-opt %s --split-input-file --verify-diagnostics -p import-linalg | filecheck %s

// The init of a product is its residual.
// CHECK-LABEL: @residual
// CHECK-NEXT: %[[PRODUCT:.*]] = opf.matmul %x, %w : (tensor<?x8xf16>, tensor<8x8xf16>) -> tensor<?x8xf32>
// CHECK-NEXT: opf.add %[[PRODUCT]], %r
// CHECK-NEXT: return
func.func @residual(%x: tensor<?x8xf16>, %w: tensor<8x8xf16>, %r: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %0 = linalg.matmul ins(%x, %w : tensor<?x8xf16>, tensor<8x8xf16>) outs(%r : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %0 : tensor<?x8xf32>
}

// -----

// Affine accesses are views, the loops tie sizes together, and a scalar becomes a tensor.
// CHECK-LABEL: @views
// CHECK-SAME: %x: tensor<?x4xf32> {opf.dims = ["s0", ""]}, %y: tensor<4x?xf32> {opf.dims = ["", "s0"]}
// CHECK-SAME: %scale: tensor<f32>
// CHECK-NEXT: opf.transpose %x
// CHECK-NEXT: opf.slice %v {axis = 0 : i64, start = 1 : i64, step = 2 : i64}
// CHECK-NOT: opf.take
func.func @views(%x: tensor<?x4xf32>, %y: tensor<4x?xf32>, %v: tensor<9xf32>, %scale: f32) -> tensor<4x?xf32> {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (2 * i + 1)>, affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%x, %v : tensor<?x4xf32>, tensor<9xf32>) outs(%y : tensor<4x?xf32>) {
  ^bb0(%a: f32, %b: f32, %out: f32):
    %1 = arith.addf %a, %b : f32
    %2 = math.fma %1, %scale, %out : f32
    linalg.yield %2 : f32
  } -> tensor<4x?xf32>
  return %0 : tensor<4x?xf32>
}

// -----

// arith on tensors may stand among opf's ops, and IREE's functions and globals are read.
// CHECK-NOT: util.global
// CHECK-LABEL: @mixed
// CHECK-NEXT: %[[W:.*]] = arith.constant dense<[1, 2]> : tensor<2xi32>
// CHECK-NEXT: opf.add %x, %[[W]]
// CHECK-NEXT: opf.relu
util.global private @w = dense_resource<"a blob"> : tensor<2xi32>
util.func public @mixed(%x: tensor<2xi32>) -> tensor<2xi32> {
  %w = util.global.load immutable @w : tensor<2xi32>
  %0 = arith.addi %x, %w overflow<nsw> : tensor<2xi32>
  %1 = opf.relu %0 : (tensor<2xi32>) -> tensor<2xi32>
  util.return %1 : tensor<2xi32>
}
{-# dialect_resources: {builtin: {"a blob": "0x040000000100000002000000"}} #-}

// -----

// CHECK-LABEL: @generated
// CHECK-NEXT: %[[ROWS:.*]] = opf.iota %n {axis = 0 : i64} : (index) -> tensor<?x1xi64>
// CHECK-NEXT: opf.broadcast %[[ROWS]], %n : (tensor<?x1xi64>, index) -> tensor<?x3xi64>
func.func @generated(%n: index) -> tensor<?x3xindex> {
  %0 = tensor.generate %n {
  ^bb0(%i: index, %j: index):
    tensor.yield %i : index
  } : tensor<?x3xindex>
  return %0 : tensor<?x3xindex>
}

// -----

func.func @elided() -> tensor<2xf32> {
  // expected-error @+1 {{the file has no data for the resource '__elided__'}}
  %0 = arith.constant dense_resource<__elided__> : tensor<2xf32>
  return %0 : tensor<2xf32>
}

// -----

func.func @alternating(%x: tensor<4xf32>, %init: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{'linalg.reduce' is not supported: its reduction is not a sum, a product, an extreme}}
  %0 = linalg.reduce ins(%x : tensor<4xf32>) outs(%init : tensor<f32>) dimensions = [0] (%in: f32, %total: f32) {
    %1 = arith.subf %in, %total : f32
    linalg.yield %1 : f32
  }
  return %0 : tensor<f32>
}

// -----

func.func @inside_a_body(%x: tensor<4xi32>) -> tensor<4xi32> {
  %0 = linalg.map ins(%x : tensor<4xi32>) outs(%x : tensor<4xi32>) (%in: i32, %out: i32) {
    // expected-error @+1 {{'math.ctpop' is not supported}}
    %1 = math.ctpop %in : i32
    linalg.yield %1 : i32
  }
  return %0 : tensor<4xi32>
}

// -----

func.func @mismatch(%x: tensor<4x5xf32>, %y: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @+1 {{its operands give the loop d2 both 5 and 4 steps}}
  %0 = linalg.matmul ins(%x, %y : tensor<4x5xf32>, tensor<4x4xf32>) outs(%y : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @size_from_data(%n: tensor<i64>) -> tensor<?xf32> {
  %0 = tensor.extract %n[] : tensor<i64>
  %1 = arith.index_cast %0 : i64 to index
  // expected-error @+1 {{'tensor.empty' is not supported: it needs a size that is computed from a tensor's contents}}
  %2 = tensor.empty(%1) : tensor<?xf32>
  return %2 : tensor<?xf32>
}

// -----

// expected-error @+1 {{'func.func' expected %x to be a tensor or an index, got memref<4xf32>}}
func.func @buffers(%x: memref<4xf32>) {
  linalg.exp ins(%x : memref<4xf32>) outs(%x : memref<4xf32>)
  return
}

// -----

func.func @pack(%x: tensor<4xf32>, %y: tensor<2x2xf32>) -> tensor<2x2xf32> {
  // expected-error @+1 {{'linalg.pack' is not supported}}
  %0 = linalg.pack %x inner_dims_pos = [0] inner_tiles = [2] into %y : tensor<4xf32> -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}
