// RUN: opfuse-opt %s -split-input-file -verify-diagnostics

func.func @scales_for_other_groups(%q: tensor<8x256xi8>, %s: tensor<8x4xf16>) {
  // expected-error @+1 {{'opf.dequantize' expected dimension 1 of 'scale', with an element for each block of [1, 128], to be equal to 2, got 4}}
  %0 = opf.dequantize %q, %s {block = [1, 128]} : (tensor<8x256xi8>, tensor<8x4xf16>) -> tensor<8x256xf16>
  return
}

// -----

func.func @no_scale_for_the_last_group(%q: tensor<8x200xi8>, %s: tensor<8x1xf16>) {
  // expected-error @+1 {{to be equal to 2, got 1}}
  %0 = opf.dequantize %q, %s {block = [1, 128]} : (tensor<8x200xi8>, tensor<8x1xf16>) -> tensor<8x200xf16>
  return
}

// -----

func.func @transposed_scales(%q: tensor<8x256xi8>, %s: tensor<2x8xf16>) {
  // expected-error @+1 {{expected dimension 0 of 'scale'}}
  %0 = opf.dequantize %q, %s {block = [1, 128]} : (tensor<8x256xi8>, tensor<2x8xf16>) -> tensor<8x256xf16>
  return
}

// -----

func.func @zeros(%q: tensor<8x256xi8>, %s: tensor<8x2xf16>, %z: tensor<8x256xi8>) {
  // expected-error @+1 {{expected dimension 1 of 'zero' to be equal to 2, got 256}}
  %0 = opf.dequantize %q, %s, %z {block = [1, 128]} : (tensor<8x256xi8>, tensor<8x2xf16>, tensor<8x256xi8>) -> tensor<8x256xf16>
  return
}

// -----

func.func @block(%q: tensor<8x256xi8>, %s: tensor<8x2xf16>) {
  // expected-error @+1 {{expected 'block' to have a size of 0 or more for each of the 2 axes of 'q', got [128]}}
  %0 = opf.dequantize %q, %s {block = [128]} : (tensor<8x256xi8>, tensor<8x2xf16>) -> tensor<8x256xf16>
  return
}

// -----

func.func @narrow_result(%q: tensor<8xi8>, %s: tensor<f32>) {
  // expected-error @+1 {{expected a result with floats of 16 bits or more}}
  %0 = opf.dequantize %q, %s {block = [0]} : (tensor<8xi8>, tensor<f32>) -> tensor<8xf8E5M2>
  return
}

// -----

func.func @bits(%w: tensor<8xi32>) {
  // expected-error @+1 {{expected 'bits' to be 1, 2, 4 or 8, got 3}}
  %0 = opf.unpack %w {bits = 3, axis = 0} : (tensor<8xi32>) -> tensor<80xui8>
  return
}

// -----

func.func @arithmetic(%x: tensor<8xf8E4M3FN>) {
  // expected-error @+1 {{'opf.add' cannot compute in f8E4M3FN: cast or dequantize it to a wider float}}
  %0 = opf.add %x, %x : (tensor<8xf8E4M3FN>, tensor<8xf8E4M3FN>) -> tensor<8xf8E4M3FN>
  return
}

// -----

func.func @narrow_product(%x: tensor<8x8xf8E4M3FN>) {
  // expected-error @+1 {{expected a result wider than FP8}}
  %0 = opf.matmul %x, %x : (tensor<8x8xf8E4M3FN>, tensor<8x8xf8E4M3FN>) -> tensor<8x8xf8E4M3FN>
  return
}
