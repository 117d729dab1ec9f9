// RUN: opfuse-opt %s | filecheck %s
// RUN: opfuse-opt %s --mlir-print-op-generic | opfuse-opt | filecheck %s

// CHECK-LABEL: func.func @names(%w_2: tensor<?xf32> {opf.dims = ["n"]}, %w_1: tensor<?xf32> {opf.donate}, %0: index)
// CHECK-NEXT: %w = opf.sub %w_1, %w_2
// CHECK-NEXT: %1 = opf.neg %w
func.func @names(%w_2: tensor<?xf32> {opf.dims = ["n"]}, %w_1: tensor<?xf32> {opf.donate}, %0: index) {
  %w_3 = opf.sub %w_1, %w_2 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %7 = opf.neg %w_3 : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// CHECK-LABEL: @attributes
// CHECK-NEXT: opf.cumsum %x {axis = 0 : i64, exclusive} :
// CHECK-NEXT: opf.transpose %x {perm = [1 : i64, 0 : i64]} :
// CHECK-NEXT: opf.rms_norm %x, %w {eps = 1.000000e-05 : f64, my.note = "kept"} :
// CHECK-NEXT: opf.softmax %x {axis = -1 : i64} :
// CHECK-NEXT: opf.iota {axis = 0 : i64} : () -> tensor<3xi32>
func.func @attributes(%x: tensor<2x3xf32>, %w: tensor<3xf32>) {
  %0 = opf.cumsum %x {axis = 0, exclusive = true, reverse = false} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %1 = opf.transpose %x {perm = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %2 = opf.rms_norm %x, %w {eps = 1e-5, my.note = "kept"} : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  %3 = "opf.softmax"(%x) <{axis = -1}> : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = opf.iota {axis = 0} : () -> tensor<3xi32>
  return
}

// CHECK-LABEL: @bit_patterns
// CHECK-NEXT: dense<0xff800000> : tensor<f32>
// CHECK-NEXT: dense<[1.000000e+00, 0x7f80]> : tensor<2xbf16>
func.func @bit_patterns() {
  %0 = arith.constant dense<0xFF800000> : tensor<f32>
  %1 = arith.constant dense<[0x3F80, 0x7F80]> : tensor<2xbf16>
  return
}

// CHECK-LABEL: @huge_splat
// CHECK-NEXT: %[[ONE:.*]] = arith.constant dense<1.500000e+00> : tensor<f32>
// CHECK-NEXT: opf.broadcast %[[ONE]] : (tensor<f32>) -> tensor<1000000x1000000xf32>
// CHECK-NEXT: dense<-1> : tensor<i8>
func.func @huge_splat() {
  %0 = arith.constant dense<1.5> : tensor<1000000x1000000xf32>
  %1 = "arith.constant"() <{value = dense<"0xFF"> : tensor<99999999999xi8>}> : () -> tensor<99999999999xi8>
  return
}

// CHECK-LABEL: @locations
// CHECK-COUNT-4: opf.neg
func.func @locations(%x: tensor<f32> loc(#later)) {
  %0 = opf.neg %x : (tensor<f32>) -> tensor<f32> loc("model.py":3:4 to :9)
  %1 = opf.neg %x : (tensor<f32>) -> tensor<f32> loc(fused<"cse">["model.py":3:4 to 5:1, unknown])
  %2 = opf.neg %x : (tensor<f32>) -> tensor<f32> loc(callsite("inner"(#later) at "model.py":1:1))
  %3 = opf.neg %x : (tensor<f32>) -> tensor<f32> loc(#later)
  return
}
#later = loc("model.py":7:1)
