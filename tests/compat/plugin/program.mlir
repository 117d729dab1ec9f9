// input: x=[[1,2],[3,-4]]
// input: w=[[0.5,0],[-1,0.25]]
// input: n=[3,-2]
!m = tensor<2x2xf32>
!v = tensor<2xi32>
func.func @main(%x: !m, %w: !m, %n: !v) -> (!m, !m, !v, tensor<2xf32>) {
  %one = arith.constant dense<1.0> : tensor<f32>
  %zero = arith.constant dense<0.0> : tensor<f32>
  %0 = opf.matmul %x, %w : (!m, !m) -> !m
  %1 = opf.exp %0 : (!m) -> !m
  %2 = opf.add %1, %one : (!m, tensor<f32>) -> !m
  %softplus = opf.log %2 : (!m) -> !m
  %distance = mylib.distance %x, %zero : (!m, tensor<f32>) -> !m
  %mad = mylib.mad %n, %n, %n : (!v, !v, !v) -> !v
  %copy = mylib.copy %w : (!m) -> !m
  %sum = opf.reduce %copy {kind = "sum", axes = [1]} : (!m) -> tensor<2xf32>
  return %softplus, %distance, %mad, %sum : !m, !m, !v, tensor<2xf32>
}
