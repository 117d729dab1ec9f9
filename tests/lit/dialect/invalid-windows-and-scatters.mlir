// RUN: opfuse-opt %s -split-input-file -verify-diagnostics

func.func @unordered_axes(%x: tensor<4x8xf16>) {
  // expected-error @+1 {{expected one or more 'axes', in increasing order, got [1, 0]}}
  %0 = opf.reduce_window %x {kind = "max", axes = [1, 0], window = [2, 2]} : (tensor<4x8xf16>) -> tensor<3x7xf16>
  return
}

// -----

func.func @no_stride(%x: tensor<8xf16>) {
  // expected-error @+1 {{expected 'strides' to list 1 integer from 1 to 1048576, got [0]}}
  %0 = opf.reduce_window %x {kind = "max", axes = [0], window = [2], strides = [0]} : (tensor<8xf16>) -> tensor<7xf16>
  return
}

// -----

func.func @padding_of_one_side(%x: tensor<8xf16>) {
  // expected-error @+1 {{expected 'padding' to list 2 integers from 0 to 1048576, got [1]}}
  %0 = opf.reduce_window %x {kind = "sum", axes = [0], window = [2], padding = [1]} : (tensor<8xf16>) -> tensor<8xf16>
  return
}

// -----

func.func @weighted_maximum(%x: tensor<8xf16>, %w: tensor<2xf16>) {
  // expected-error @+1 {{expected no weights for the kind "max"}}
  %0 = opf.reduce_window %x, %w {kind = "max", axes = [0], window = [2]} : (tensor<8xf16>, tensor<2xf16>) -> tensor<7xf16>
  return
}

// -----

func.func @weights_of_another_window(%x: tensor<8x4xf16>, %w: tensor<3x4xf16>) {
  // expected-error @+1 {{expected dimension 0 of 'weights' to be equal to 2, got 3}}
  %0 = opf.reduce_window %x, %w {kind = "sum", axes = [0], window = [2]} : (tensor<8x4xf16>, tensor<3x4xf16>) -> tensor<7x4xf16>
  return
}

// -----

func.func @narrower_sum(%x: tensor<8xf32>) {
  // expected-error @+1 {{expected a result with f32 elements}}
  %0 = opf.reduce_window %x {kind = "sum", axes = [0], window = [2]} : (tensor<8xf32>) -> tensor<7xf16>
  return
}

// -----

func.func @narrower_updates(%x: tensor<4x8xf32>, %at: tensor<6x1xi32>, %y: tensor<6x7xf32>) {
  // expected-error @+1 {{expected dimension 1 of 'updates' to be equal to 8, got 7}}
  %0 = opf.scatter_reduce %x, %at, %y {kind = "sum", axis = 0} : (tensor<4x8xf32>, tensor<6x1xi32>, tensor<6x7xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @indices_of_a_lower_rank(%x: tensor<4x8xf32>, %at: tensor<8xi32>, %y: tensor<8x8xf32>) {
  // expected-error @+1 {{expected 'indices' to have rank 2, got tensor<8xi32>}}
  %0 = opf.scatter_reduce %x, %at, %y {kind = "sum", axis = 0} : (tensor<4x8xf32>, tensor<8xi32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @sum_of_booleans(%x: tensor<4xi1>, %at: tensor<4xi32>) {
  // expected-error @+1 {{expected 'x' to have integer or float elements}}
  %0 = opf.scatter_reduce %x, %at, %x {kind = "sum", axis = 0} : (tensor<4xi1>, tensor<4xi32>, tensor<4xi1>) -> tensor<4xi1>
  return
}

// -----

func.func @shift_of_floats(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected operands to have integer elements}}
  %0 = opf.shift_left %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}
