// The program that is quickest to build.
!v = tensor<2xf32>
func.func @main(%x: !v) -> !v {
  %0 = opf.relu %x : (!v) -> !v
  return %0 : !v
}
