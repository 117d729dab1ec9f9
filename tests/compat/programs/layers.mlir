// Products, reductions and layers.
!m = tensor<4x8xf32>
!h = tensor<4x2x8xf32>
func.func @main(%x: !m, %w: tensor<8x3xf32>, %row: tensor<8xf32>, %bias: tensor<8xf32>, %heads: !h,
    %positions: tensor<4xi32>, %frequencies: tensor<2xf32>, %a: tensor<4x8xf16>, %b: tensor<8x8xf16>,
    %c: tensor<4x8xi8>, %d: tensor<8x2xi8>) -> (tensor<4x3xf32>, tensor<4x2x3xf32>, tensor<4xf32>, !m, tensor<4x2xi32>,
    tensor<2xf32>, tensor<8xf32>, tensor<4x1xf32>, tensor<f32>, tensor<4xi32>, tensor<1x8xi32>, !m, !m, !m, !h, !h,
    !h) {
  %product = opf.matmul %x, %w : (!m, tensor<8x3xf32>) -> tensor<4x3xf32>
  %batched = opf.matmul %heads, %w : (!h, tensor<8x3xf32>) -> tensor<4x2x3xf32>
  %by_vector = opf.matmul %x, %row : (!m, tensor<8xf32>) -> tensor<4xf32>
  %widened = opf.matmul %a, %b : (tensor<4x8xf16>, tensor<8x8xf16>) -> !m
  %of_integers = opf.matmul %c, %d : (tensor<4x8xi8>, tensor<8x2xi8>) -> tensor<4x2xi32>
  %sum = opf.reduce %heads {kind = "sum", axes = [0, 2]} : (!h) -> tensor<2xf32>
  %prod = opf.reduce %x {kind = "prod", axes = [0]} : (!m) -> tensor<8xf32>
  %max = opf.reduce %x {kind = "max", axes = [-1], keepdims} : (!m) -> tensor<4x1xf32>
  %min = opf.reduce %x {kind = "min", axes = [0, 1]} : (!m) -> tensor<f32>
  %argmax = opf.reduce %c {kind = "argmax", axes = [1]} : (tensor<4x8xi8>) -> tensor<4xi32>
  %argmin = opf.reduce %x {kind = "argmin", axes = [0], keepdims} : (!m) -> tensor<1x8xi32>
  %softmax = opf.softmax %x {axis = 0} : (!m) -> !m
  %rms_norm = opf.rms_norm %x, %row {eps = 0.25} : (!m, tensor<8xf32>) -> !m
  %layer_norm = opf.layer_norm %x, %row, %bias {eps = 1e-5} : (!m, tensor<8xf32>, tensor<8xf32>) -> !m
  %rope = opf.rope %heads, %positions {theta = 100.0} : (!h, tensor<4xi32>) -> !h
  %interleaved = opf.rope %heads, %positions {theta = 100.0, interleaved} : (!h, tensor<4xi32>) -> !h
  %partial = opf.rope %heads, %positions, %frequencies : (!h, tensor<4xi32>, tensor<2xf32>) -> !h
  return %product, %batched, %by_vector, %widened, %of_integers, %sum, %prod, %max, %min, %argmax, %argmin, %softmax,
    %rms_norm, %layer_norm, %rope, %interleaved, %partial : tensor<4x3xf32>, tensor<4x2x3xf32>, tensor<4xf32>, !m,
    tensor<4x2xi32>, tensor<2xf32>, tensor<8xf32>, tensor<4x1xf32>, tensor<f32>, tensor<4xi32>, tensor<1x8xi32>, !m, !m,
    !m, !h, !h, !h
}
