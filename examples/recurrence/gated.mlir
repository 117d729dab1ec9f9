// input: log_a=2x100x48
!t = tensor<?x?x48xf32>
func.func @main(%log_a: !t, %b: !t, %gate: !t) -> !t {
  %0 = opf.cumsum %log_a {axis = 1} : (!t) -> !t
  %decay = opf.exp %0 : (!t) -> !t
  %1 = opf.div %b, %decay : (!t, !t) -> !t
  %2 = opf.cumsum %1 {axis = 1} : (!t) -> !t
  %h = opf.mul %decay, %2 : (!t, !t) -> !t
  %3 = opf.silu %gate : (!t) -> !t
  %y = opf.mul %h, %3 : (!t, !t) -> !t
  return %y : !t
}
