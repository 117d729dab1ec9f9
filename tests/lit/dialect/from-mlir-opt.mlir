// What mlir-opt 22 prints from our generic form, with --allow-unregistered-dialect --mlir-print-debuginfo.
// RUN: opfuse-opt %s | filecheck %s

// CHECK: func.func @main(%arg0: tensor<?x4xbf16> {opf.dims = ["n", ""]}, %arg1: tensor<4xbf16>)
// CHECK-NEXT: dense<0xff80> : tensor<bf16>
// CHECK-NEXT: opf.rms_norm %arg0, %arg1 {eps = 1.000000e-05 : f64}
// CHECK-NEXT: opf.max
// CHECK-NEXT: opf.cumsum %{{.*}} {axis = -1 : i64, exclusive}
// CHECK-NEXT: opf.transpose %{{.*}} {perm = [1 : i64, 0 : i64]}
#loc2 = loc("<stdin>":3:8)
#loc3 = loc("<stdin>":3:30)
module {
  func.func @main(%arg0: tensor<?x4xbf16> {opf.dims = ["n", ""]} loc("<stdin>":3:8), %arg1: tensor<4xbf16> loc("<stdin>":3:30)) -> tensor<4x?xbf16> {
    %cst = arith.constant dense<0xFF80> : tensor<bf16> loc(#loc4)
    %0 = "opf.rms_norm"(%arg0, %arg1) <{eps = 1.000000e-05 : f64}> : (tensor<?x4xbf16>, tensor<4xbf16>) -> tensor<?x4xbf16> loc(#loc5)
    %1 = "opf.max"(%0, %cst) : (tensor<?x4xbf16>, tensor<bf16>) -> tensor<?x4xbf16> loc(#loc6)
    %2 = "opf.cumsum"(%1) <{axis = -1 : i64, exclusive}> : (tensor<?x4xbf16>) -> tensor<?x4xbf16> loc(#loc7)
    %3 = "opf.transpose"(%2) <{perm = [1, 0]}> : (tensor<?x4xbf16>) -> tensor<4x?xbf16> loc(#loc8)
    return %3 : tensor<4x?xbf16> loc(#loc9)
  } loc(#loc1)
} loc(#loc)
#loc = loc("<stdin>":1:1)
#loc1 = loc("<stdin>":2:3)
#loc4 = loc("<stdin>":4:12)
#loc5 = loc("<stdin>":5:10)
#loc6 = loc("<stdin>":6:10)
#loc7 = loc("<stdin>":7:10)
#loc8 = loc("<stdin>":8:10)
#loc9 = loc("<stdin>":9:5)

