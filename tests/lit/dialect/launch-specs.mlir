// RUN: opfuse-opt %s -split-input-file -verify-diagnostics | filecheck %s

// CHECK: spec = #launch.spec<sort {axis = 0 : i64}>
launch.source @sort {}
func.func @main(%x: tensor<4xf32>, %at: tensor<4xi64>) {
  launch.run %x, %x, %at {kernel = @sort, spec = #launch.spec<sort {axis = 0}>, outputs = 2} : (tensor<4xf32>, tensor<4xf32>, tensor<4xi64>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{'sort' has no field 'axsi'; did you mean 'axis'?}}
  launch.run %x {kernel = @sort, spec = #launch.spec<sort {axsi = 0}>, outputs = 1} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 'gemm' to have the field 'parts'}}
  launch.run %x {kernel = @gemm, spec = #launch.spec<gemm {accumulator = "f32"}>, outputs = 1} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 'axis' to be of type int, got 'last'}}
  launch.run %x {kernel = @sort, spec = #launch.spec<sort {axis = "last"}>, outputs = 1} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{unknown kernel family 'sorts'}}
  launch.run %x {kernel = @sort, spec = #launch.spec<sorts {}>, outputs = 1} : (tensor<4xf32>) -> ()
  return
}

// -----

launch.source @map {}
func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 'pointwise' to refer to tensors among the operands, got 5}}
  launch.run %x, %x {kernel = @map, spec = #launch.spec<map {inputs = 1, pointwise = [0, 5]}>, outputs = 1} : (tensor<4xf32>, tensor<4xf32>) -> ()
  return
}
