// RUN: opfuse-opt %s -split-input-file -verify-diagnostics

func.func @only_the_ends(%a: tensor<6x4xf32>, %b: tensor<3x4x2xf32>, %offsets: tensor<3xi32>) {
  // expected-error @+1 {{'opf.grouped_matmul' expected the length of 'offsets' to be equal to 4, got 3}}
  %0 = opf.grouped_matmul %a, %b, %offsets : (tensor<6x4xf32>, tensor<3x4x2xf32>, tensor<3xi32>) -> tensor<6x2xf32>
  return
}

// -----

func.func @transposed_weights(%a: tensor<6x4xf32>, %b: tensor<3x2x4xf32>, %offsets: tensor<4xi32>) {
  // expected-error @+1 {{expected the contracted size of the right operand to be equal to 4, got 2}}
  %0 = opf.grouped_matmul %a, %b, %offsets : (tensor<6x4xf32>, tensor<3x2x4xf32>, tensor<4xi32>) -> tensor<6x2xf32>
  return
}

// -----

func.func @one_matrix(%a: tensor<6x4xf32>, %b: tensor<4x2xf32>, %offsets: tensor<2xi32>) {
  // expected-error @+1 {{expected 'b' to have rank 3}}
  %0 = opf.grouped_matmul %a, %b, %offsets : (tensor<6x4xf32>, tensor<4x2xf32>, tensor<2xi32>) -> tensor<6x2xf32>
  return
}

// -----

func.func @float_offsets(%a: tensor<6x4xf32>, %b: tensor<3x4x2xf32>, %offsets: tensor<4xf32>) {
  // expected-error @+1 {{expected 'offsets' to have i32 elements}}
  %0 = opf.grouped_matmul %a, %b, %offsets : (tensor<6x4xf32>, tensor<3x4x2xf32>, tensor<4xf32>) -> tensor<6x2xf32>
  return
}
