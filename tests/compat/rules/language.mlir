// Programs for language.rules. An `ops:` comment lists the ops that its function has afterwards, constants aside.
!m = tensor<4x8xf32>

// ops: abs
func.func @pattern(%x: !m) -> !m {
  %square = opf.mul %x, %x : (!m, !m) -> !m
  %y = opf.sqrt %square : (!m) -> !m
  return %y : !m
}

// ops: abs
func.func @second_alternative(%x: !m) -> !m {
  %two = arith.constant dense<2.0> : tensor<f32>
  %square = opf.pow %x, %two : (!m, tensor<f32>) -> !m
  %y = opf.sqrt %square : (!m) -> !m
  return %y : !m
}

// ops: mul sqrt
func.func @name_used_twice(%x: !m, %z: !m) -> !m {
  %product = opf.mul %x, %z : (!m, !m) -> !m
  %y = opf.sqrt %product : (!m) -> !m
  return %y : !m
}

// ops: mul sqrt
func.func @condition_fails(%x: !m) -> (!m, !m) {
  %square = opf.mul %x, %x : (!m, !m) -> !m
  %y = opf.sqrt %square : (!m) -> !m
  return %square, %y : !m, !m
}

// ops: 
func.func @wildcard(%c: tensor<4x8xi1>, %x: !m) -> !m {
  %y = opf.select %c, %x, %x : (tensor<4x8xi1>, !m, !m) -> !m
  return %y : !m
}

// ops: sub
func.func @either_order(%x: !m, %z: !m) -> !m {
  %negated = opf.neg %z : (!m) -> !m
  %y = opf.add %negated, %x : (!m, !m) -> !m
  return %y : !m
}

// ops: 
func.func @keyword_as_op(%x: tensor<4xi1>) -> tensor<4xi1> {
  %a = opf.not %x : (tensor<4xi1>) -> tensor<4xi1>
  %y = opf.not %a : (tensor<4xi1>) -> tensor<4xi1>
  return %y : tensor<4xi1>
}

// ops: add
func.func @number_under_views(%x: !m) -> !m {
  %half = arith.constant dense<0.5> : tensor<1xf64>
  %narrow = opf.cast %half : (tensor<1xf64>) -> tensor<1xf32>
  %spread = opf.broadcast %narrow : (tensor<1xf32>) -> !m
  %y = opf.div %x, %spread : (!m, !m) -> !m
  return %y : !m
}

// ops: div
func.func @another_number(%x: !m) -> !m {
  %c = arith.constant dense<0.25> : tensor<f32>
  %y = opf.div %x, %c : (!m, tensor<f32>) -> !m
  return %y : !m
}

// ops: mul
func.func @rounded_number(%x: tensor<4xf16>) -> tensor<4xf16> {
  %c = arith.constant dense<0.1> : tensor<f16>
  %y = opf.div %x, %c : (tensor<4xf16>, tensor<f16>) -> tensor<4xf16>
  return %y : tensor<4xf16>
}

// ops: 
func.func @infinity(%x: !m) -> !m {
  %c = arith.constant dense<0xFF800000> : tensor<f32>
  %y = opf.max %x, %c : (!m, tensor<f32>) -> !m
  return %y : !m
}

// ops: cos
func.func @optional_present(%x: !m) -> !m {
  %a = opf.neg %x : (!m) -> !m
  %b = opf.abs %a : (!m) -> !m
  %y = opf.cos %b : (!m) -> !m
  return %y : !m
}

// ops: cos
func.func @optional_absent(%x: !m) -> !m {
  %b = opf.abs %x : (!m) -> !m
  %y = opf.cos %b : (!m) -> !m
  return %y : !m
}

// ops: softmax
func.func @bound_attribute(%x: !m, %row: tensor<8xf32>) -> !m {
  %c = arith.constant dense<3.0> : tensor<f32>
  %shifted = opf.add %x, %c : (!m, tensor<f32>) -> !m
  %y = opf.softmax %shifted {axis = 1} : (!m) -> !m
  return %y : !m
}

// ops: reduce
func.func @omitted_attribute_absent(%x: !m) -> tensor<4x1xf32> {
  %a = opf.cumsum %x {axis = 1} : (!m) -> !m
  %y = opf.slice %a {axis = 1, start = -1} : (!m) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

// ops: cumsum slice
func.func @omitted_attribute_present(%x: !m) -> tensor<4x1xf32> {
  %a = opf.cumsum %x {axis = 1, exclusive} : (!m) -> !m
  %y = opf.slice %a {axis = 1, start = -1} : (!m) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

// ops: 
func.func @attributes_by_value(%x: tensor<4x1xf32>) -> tensor<4x1xf32> {
  %y = opf.reduce %x {kind = "max", axes = [1], keepdims} : (tensor<4x1xf32>) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

// ops: reduce
func.func @attribute_of_another_value(%x: tensor<4x1xf32>) -> tensor<4x1xf32> {
  %y = opf.reduce %x {kind = "prod", axes = [1], keepdims} : (tensor<4x1xf32>) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

// ops: concat
func.func @remaining_operands(%x: !m, %z: !m) -> tensor<16x8xf32> {
  %a = opf.concat %x, %z {axis = 0} : (!m, !m) -> tensor<8x8xf32>
  %y = opf.concat %a, %x, %z {axis = 0} : (tensor<8x8xf32>, !m, !m) -> tensor<16x8xf32>
  return %y : tensor<16x8xf32>
}

// ops: softmax
func.func @open_operands(%x: !m, %row: tensor<8xf32>) -> !m {
  %a = opf.softmax %x {axis = 0} : (!m) -> !m
  %y = opf.relu %a : (!m) -> !m
  return %y : !m
}

// ops: silu sub abs
func.func @any_elementwise(%x: !m, %z: !m) -> !m {
  %a = opf.silu %z : (!m) -> !m
  %b = opf.sub %x, %a : (!m, !m) -> !m
  %c = opf.abs %b : (!m) -> !m
  %y = opf.abs %c : (!m) -> !m
  return %y : !m
}

// ops: exp transpose
func.func @any_view(%x: !m) -> tensor<8x4xf32> {
  %a = opf.exp %x : (!m) -> !m
  %b = opf.transpose %a {perm = [1, 0]} : (!m) -> tensor<8x4xf32>
  %y = opf.relu %b : (tensor<8x4xf32>) -> tensor<8x4xf32>
  return %y : tensor<8x4xf32>
}

// ops: neg add
func.func @any_constant(%x: tensor<2xf32>) -> tensor<2xf32> {
  %c = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %y = opf.sub %x, %c : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// ops: mul tanh add mul
func.func @emit_steps(%x: !m) -> !m {
  %y = opf.sigmoid %x : (!m) -> !m
  return %y : !m
}

// ops: cast neg max cast
func.func @emit_like(%x: tensor<4xi8>) -> tensor<4xi8> {
  %y = opf.abs %x : (tensor<4xi8>) -> tensor<4xi8>
  return %y : tensor<4xi8>
}

// ops: rms_norm
func.func @emit_expression(%x: !m, %w: tensor<8xf32>) -> !m {
  %two = arith.constant dense<2.0> : tensor<f32>
  %a = opf.mul %x, %two : (!m, tensor<f32>) -> !m
  %y = opf.rms_norm %a, %w {eps = 0.5} : (!m, tensor<8xf32>) -> !m
  return %y : !m
}

// ops: cast
func.func @result_of_another_type(%x: tensor<4xf16>) -> tensor<4xf32> {
  %y = opf.cast %x : (tensor<4xf16>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
