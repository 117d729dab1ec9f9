// Each function is named after a rule of the pass fuse-elementwise, and makes that rule fire.
!m = tensor<4x8xf32>

func.func @grow_region(%x: !m) -> !m {
  %a = opf.exp %x : (!m) -> !m
  %y = opf.tanh %a : (!m) -> !m
  return %y : !m
}

func.func @merge_kernels(%x: !m) -> tensor<4xf32> {
  %a = opf.exp %x : (!m) -> !m
  %y = opf.reduce %a {kind = "sum", axes = [1]} : (!m) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

func.func @merge_into_rows(%x: !m) -> !m {
  %sum = opf.reduce %x {kind = "sum", axes = [1], keepdims} : (!m) -> tensor<4x1xf32>
  %y = opf.div %x, %sum : (!m, tensor<4x1xf32>) -> !m
  return %y : !m
}

func.func @merge_into_gather(%x: !m, %rows: tensor<2xi32>) -> tensor<2x8xf32> {
  %a = opf.exp %x : (!m) -> !m
  %y = opf.take %a, %rows {axis = 0} : (!m, tensor<2xi32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

func.func @map_after_reshape(%x: !m) -> tensor<32xf32> {
  %a = opf.exp %x : (!m) -> !m
  %reshaped = opf.reshape %a : (!m) -> tensor<32xf32>
  %y = opf.tanh %reshaped : (tensor<32xf32>) -> tensor<32xf32>
  return %y : tensor<32xf32>
}

func.func @split_long_concat(%x: tensor<2xf32>) -> tensor<200xf32> {
  %y = opf.concat %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x,
      %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x,
      %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x,
      %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x {axis = 0}
    : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>,
      tensor<2xf32>, tensor<2xf32>) -> tensor<200xf32>
  return %y : tensor<200xf32>
}

func.func @start_map(%x: !m) -> !m {
  %y = opf.exp %x : (!m) -> !m
  return %y : !m
}

func.func @start_reduce(%x: !m) -> !m {
  %y = opf.softmax %x {axis = 1} : (!m) -> !m
  return %y : !m
}
