// Each function is named after a rule of the pass canonicalize, and makes that rule fire.
!m = tensor<4x8xf32>

func.func @drop_identity_transpose(%x: !m) -> !m {
  %y = opf.transpose %x {perm = [0, 1]} : (!m) -> !m
  return %y : !m
}

func.func @merge_transposes(%x: tensor<2x3x4xf32>) -> tensor<3x4x2xf32> {
  %a = opf.transpose %x {perm = [1, 0, 2]} : (tensor<2x3x4xf32>) -> tensor<3x2x4xf32>
  %y = opf.transpose %a {perm = [0, 2, 1]} : (tensor<3x2x4xf32>) -> tensor<3x4x2xf32>
  return %y : tensor<3x4x2xf32>
}

func.func @drop_identity_view(%x: !m) -> !m {
  %y = opf.reshape %x : (!m) -> !m
  return %y : !m
}

func.func @merge_reshapes(%x: !m) -> tensor<2x16xf32> {
  %a = opf.reshape %x : (!m) -> tensor<32xf32>
  %y = opf.reshape %a : (tensor<32xf32>) -> tensor<2x16xf32>
  return %y : tensor<2x16xf32>
}

func.func @merge_broadcasts(%x: tensor<8xf32>) -> tensor<2x4x8xf32> {
  %a = opf.broadcast %x : (tensor<8xf32>) -> !m
  %y = opf.broadcast %a : (!m) -> tensor<2x4x8xf32>
  return %y : tensor<2x4x8xf32>
}

func.func @broadcast_adds_its_own_axes(%x: tensor<8xf32>) -> !m {
  %a = opf.reshape %x : (tensor<8xf32>) -> tensor<1x8xf32>
  %y = opf.broadcast %a : (tensor<1x8xf32>) -> !m
  return %y : !m
}

func.func @drop_explicit_broadcast(%x: !m, %row: tensor<8xf32>) -> !m {
  %a = opf.broadcast %row : (tensor<8xf32>) -> !m
  %y = opf.add %x, %a : (!m, !m) -> !m
  return %y : !m
}

func.func @drop_leading_ones(%x: !m, %row: tensor<8xf32>) -> !m {
  %a = opf.reshape %row : (tensor<8xf32>) -> tensor<1x8xf32>
  %y = opf.add %x, %a : (!m, tensor<1x8xf32>) -> !m
  return %y : !m
}

func.func @shrink_splat(%x: !m) -> !m {
  %c = arith.constant dense<3.0> : !m
  %y = opf.add %x, %c : (!m, !m) -> !m
  return %y : !m
}

func.func @drop_identity_cast(%x: tensor<4xi32>) -> tensor<4xi32> {
  %y = opf.cast %x : (tensor<4xi32>) -> tensor<4xi32>
  return %y : tensor<4xi32>
}

func.func @fold_constants(%x: tensor<2xf32>) -> tensor<2xf32> {
  %c = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %d = opf.add %c, %c : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %y = opf.mul %x, %d : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

func.func @drop_neutral_operand(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %y = opf.mul %x, %one : (!m, tensor<f32>) -> !m
  return %y : !m
}

func.func @drop_neutral_condition(%x: tensor<4xi1>) -> tensor<4xi1> {
  %true = arith.constant dense<true> : tensor<i1>
  %y = opf.and %x, %true : (tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  return %y : tensor<4xi1>
}

func.func @rotate_before_transpose(%x: tensor<3x2x8xf32>, %cos: tensor<3x8xf32>, %sin: tensor<3x8xf32>)
    -> tensor<2x3x8xf32> {
  %heads = opf.transpose %x {perm = [1, 0, 2]} : (tensor<3x2x8xf32>) -> tensor<2x3x8xf32>
  %low = opf.slice %heads {axis = 2, stop = 4} : (tensor<2x3x8xf32>) -> tensor<2x3x4xf32>
  %high = opf.slice %heads {axis = 2, start = 4} : (tensor<2x3x8xf32>) -> tensor<2x3x4xf32>
  %negated = opf.neg %high : (tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  %rotated = opf.concat %negated, %low {axis = 2} : (tensor<2x3x4xf32>, tensor<2x3x4xf32>) -> tensor<2x3x8xf32>
  %a = opf.mul %heads, %cos : (tensor<2x3x8xf32>, tensor<3x8xf32>) -> tensor<2x3x8xf32>
  %b = opf.mul %rotated, %sin : (tensor<2x3x8xf32>, tensor<3x8xf32>) -> tensor<2x3x8xf32>
  %y = opf.add %a, %b : (tensor<2x3x8xf32>, tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return %y : tensor<2x3x8xf32>
}

func.func @keep_reduced_axes(%x: !m) -> tensor<4x1xf32> {
  %a = opf.reduce %x {kind = "sum", axes = [1]} : (!m) -> tensor<4xf32>
  %y = opf.reshape %a : (tensor<4xf32>) -> tensor<4x1xf32>
  return %y : tensor<4x1xf32>
}

func.func @raise_rsqrt(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %root = opf.sqrt %x : (!m) -> !m
  %y = opf.div %one, %root : (tensor<f32>, !m) -> !m
  return %y : !m
}

func.func @raise_sigmoid(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %a = opf.neg %x : (!m) -> !m
  %b = opf.exp %a : (!m) -> !m
  %c = opf.add %b, %one : (!m, tensor<f32>) -> !m
  %y = opf.div %one, %c : (tensor<f32>, !m) -> !m
  return %y : !m
}

func.func @raise_silu(%x: !m) -> !m {
  %gate = opf.sigmoid %x : (!m) -> !m
  %y = opf.mul %x, %gate : (!m, !m) -> !m
  return %y : !m
}

func.func @raise_gelu(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %half = arith.constant dense<0.5> : tensor<f32>
  %c = arith.constant dense<0.70710678> : tensor<f32>
  %scaled = opf.mul %x, %c : (!m, tensor<f32>) -> !m
  %erf = opf.erf %scaled : (!m) -> !m
  %twice = opf.add %erf, %one : (!m, tensor<f32>) -> !m
  %halved = opf.mul %x, %half : (!m, tensor<f32>) -> !m
  %y = opf.mul %halved, %twice : (!m, !m) -> !m
  return %y : !m
}

func.func @raise_tanh_gelu(%x: !m) -> !m {
  %one = arith.constant dense<1.0> : tensor<f32>
  %half = arith.constant dense<0.5> : tensor<f32>
  %a = arith.constant dense<0.044715> : tensor<f32>
  %b = arith.constant dense<0.79788456> : tensor<f32>
  %square = opf.mul %x, %x : (!m, !m) -> !m
  %cube = opf.mul %square, %x : (!m, !m) -> !m
  %cubic = opf.mul %cube, %a : (!m, tensor<f32>) -> !m
  %sum = opf.add %x, %cubic : (!m, !m) -> !m
  %inner = opf.mul %sum, %b : (!m, tensor<f32>) -> !m
  %tanh = opf.tanh %inner : (!m) -> !m
  %twice = opf.add %tanh, %one : (!m, tensor<f32>) -> !m
  %halved = opf.mul %x, %half : (!m, tensor<f32>) -> !m
  %y = opf.mul %halved, %twice : (!m, !m) -> !m
  return %y : !m
}

func.func @peak_after_transpose(%x: tensor<2x3x8xf32>) -> tensor<3x2x8xf32> {
  %turned = opf.transpose %x {perm = [1, 0, 2]} : (tensor<2x3x8xf32>) -> tensor<3x2x8xf32>
  %max = opf.reduce %x {kind = "max", axes = [2]} : (tensor<2x3x8xf32>) -> tensor<2x3xf32>
  %peak = opf.transpose %max {perm = [1, 0]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %rows = opf.reshape %peak : (tensor<3x2xf32>) -> tensor<3x2x1xf32>
  %y = opf.sub %turned, %rows : (tensor<3x2x8xf32>, tensor<3x2x1xf32>) -> tensor<3x2x8xf32>
  return %y : tensor<3x2x8xf32>
}

func.func @raise_softmax(%x: !m) -> !m {
  %max = opf.reduce %x {kind = "max", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %shifted = opf.sub %x, %max : (!m, tensor<4x1xf32>) -> !m
  %exp = opf.exp %shifted : (!m) -> !m
  %sum = opf.reduce %exp {kind = "sum", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %y = opf.div %exp, %sum : (!m, tensor<4x1xf32>) -> !m
  return %y : !m
}

func.func @raise_rms_norm(%x: !m) -> !m {
  %n = arith.constant dense<8.0> : tensor<f32>
  %eps = arith.constant dense<1e-5> : tensor<f32>
  %square = opf.mul %x, %x : (!m, !m) -> !m
  %mean_sum = opf.reduce %square {kind = "sum", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %mean = opf.div %mean_sum, %n : (tensor<4x1xf32>, tensor<f32>) -> tensor<4x1xf32>
  %variance = opf.add %mean, %eps : (tensor<4x1xf32>, tensor<f32>) -> tensor<4x1xf32>
  %inverse = opf.rsqrt %variance : (tensor<4x1xf32>) -> tensor<4x1xf32>
  %y = opf.mul %x, %inverse : (!m, tensor<4x1xf32>) -> !m
  return %y : !m
}

func.func @weight_after_norm(%x: !m, %weight: tensor<8xf32>) -> !m {
  %n = arith.constant dense<8.0> : tensor<f32>
  %eps = arith.constant dense<1e-5> : tensor<f32>
  %square = opf.mul %x, %x : (!m, !m) -> !m
  %mean_sum = opf.reduce %square {kind = "sum", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %mean = opf.div %mean_sum, %n : (tensor<4x1xf32>, tensor<f32>) -> tensor<4x1xf32>
  %variance = opf.add %mean, %eps : (tensor<4x1xf32>, tensor<f32>) -> tensor<4x1xf32>
  %inverse = opf.rsqrt %variance : (tensor<4x1xf32>) -> tensor<4x1xf32>
  %factor = opf.mul %inverse, %weight : (tensor<4x1xf32>, tensor<8xf32>) -> !m
  %y = opf.mul %x, %factor : (!m, !m) -> !m
  return %y : !m
}

func.func @raise_layer_norm(%x: !m, %weight: tensor<8xf32>) -> !m {
  %n = arith.constant dense<8.0> : tensor<f32>
  %mean_sum = opf.reduce %x {kind = "sum", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %mean = opf.div %mean_sum, %n : (tensor<4x1xf32>, tensor<f32>) -> tensor<4x1xf32>
  %centred = opf.sub %x, %mean : (!m, tensor<4x1xf32>) -> !m
  %y = opf.rms_norm %centred, %weight {eps = 1e-5} : (!m, tensor<8xf32>) -> !m
  return %y : !m
}

func.func @fold_casts_into_norm(%x: tensor<4x8xf16>) -> tensor<4x8xf16> {
  %ones = arith.constant dense<1.0> : tensor<8xf32>
  %wide = opf.cast %x : (tensor<4x8xf16>) -> !m
  %normed = opf.rms_norm %wide, %ones {eps = 1e-5} : (!m, tensor<8xf32>) -> !m
  %y = opf.cast %normed : (!m) -> tensor<4x8xf16>
  return %y : tensor<4x8xf16>
}

func.func @fold_weight_into_norm(%x: !m, %weight: tensor<8xf32>) -> !m {
  %ones = arith.constant dense<1.0> : tensor<8xf32>
  %normed = opf.rms_norm %x, %ones {eps = 1e-5} : (!m, tensor<8xf32>) -> !m
  %y = opf.mul %normed, %weight : (!m, tensor<8xf32>) -> !m
  return %y : !m
}

func.func @fold_bias_into_norm(%x: !m, %weight: tensor<8xf32>, %bias: tensor<8xf32>) -> !m {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %normed = opf.layer_norm %x, %weight, %zeros {eps = 1e-5} : (!m, tensor<8xf32>, tensor<8xf32>) -> !m
  %y = opf.add %normed, %bias : (!m, tensor<8xf32>) -> !m
  return %y : !m
}

func.func @prepend_before_sum(%x: tensor<4xi32>) -> tensor<5xi32> {
  %zero = arith.constant dense<0> : tensor<1xi32>
  %sums = opf.cumsum %x {axis = 0} : (tensor<4xi32>) -> tensor<4xi32>
  %y = opf.concat %zero, %sums {axis = 0} : (tensor<1xi32>, tensor<4xi32>) -> tensor<5xi32>
  return %y : tensor<5xi32>
}

func.func @sort_to_topk(%x: !m) -> tensor<4x2xf32> {
  %sorted, %order = opf.sort %x {axis = 1, descending} : (!m) -> (!m, tensor<4x8xi32>)
  %y = opf.slice %sorted {axis = 1, stop = 2} : (!m) -> tensor<4x2xf32>
  return %y : tensor<4x2xf32>
}
