// input: forget=2x40x48
!t = tensor<?x?x48xf32>
func.func @main(%forget: !t, %b: !t, %gate: !t) -> !t {
  %least = arith.constant dense<0.001> : tensor<f32>
  %kept = opf.sigmoid %forget : (!t) -> !t
  %a = opf.max %kept, %least : (!t, tensor<f32>) -> !t
  %decay = opf.cumprod %a {axis = 1} : (!t) -> !t
  %0 = opf.div %b, %decay : (!t, !t) -> !t
  %1 = opf.cumsum %0 {axis = 1} : (!t) -> !t
  %h = opf.mul %decay, %1 : (!t, !t) -> !t
  %2 = opf.silu %gate : (!t) -> !t
  %y = opf.mul %h, %2 : (!t, !t) -> !t
  return %y : !t
}
