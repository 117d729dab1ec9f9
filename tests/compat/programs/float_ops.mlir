// Every elementwise op on floats. %p is positive.
!f = tensor<2x4xf32>
!b = tensor<2x4xi1>
func.func @main(%x: !f, %y: !f, %p: !f, %row: tensor<4xf32>, %column: tensor<2x1xf32>) -> (!f, !f, !f, !f, !f, !f, !f,
    !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !b, !b, !b, !b, !b, !b, !f) {
  %exp = opf.exp %x : (!f) -> !f
  %tanh = opf.tanh %x : (!f) -> !f
  %erf = opf.erf %x : (!f) -> !f
  %erfc = opf.erfc %x : (!f) -> !f
  %sin = opf.sin %x : (!f) -> !f
  %cos = opf.cos %x : (!f) -> !f
  %sigmoid = opf.sigmoid %x : (!f) -> !f
  %silu = opf.silu %x : (!f) -> !f
  %gelu = opf.gelu %x : (!f) -> !f
  %neg = opf.neg %x : (!f) -> !f
  %abs = opf.abs %x : (!f) -> !f
  %relu = opf.relu %x : (!f) -> !f
  %log = opf.log %p : (!f) -> !f
  %sqrt = opf.sqrt %p : (!f) -> !f
  %rsqrt = opf.rsqrt %p : (!f) -> !f
  %tanh_gelu = opf.gelu %x {approximate = "tanh"} : (!f) -> !f
  %add = opf.add %x, %row : (!f, tensor<4xf32>) -> !f
  %sub = opf.sub %x, %column : (!f, tensor<2x1xf32>) -> !f
  %mul = opf.mul %x, %y : (!f, !f) -> !f
  %pow = opf.pow %p, %y : (!f, !f) -> !f
  %div = opf.div %x, %p : (!f, !f) -> !f
  %rem = opf.rem %x, %p : (!f, !f) -> !f
  %max = opf.max %x, %y : (!f, !f) -> !f
  %min = opf.min %x, %y : (!f, !f) -> !f
  %eq = opf.compare %x, %y {predicate = "eq"} : (!f, !f) -> !b
  %ne = opf.compare %x, %y {predicate = "ne"} : (!f, !f) -> !b
  %lt = opf.compare %x, %y {predicate = "lt"} : (!f, !f) -> !b
  %le = opf.compare %x, %y {predicate = "le"} : (!f, !f) -> !b
  %gt = opf.compare %x, %y {predicate = "gt"} : (!f, !f) -> !b
  %ge = opf.compare %x, %y {predicate = "ge"} : (!f, !f) -> !b
  %select = opf.select %lt, %x, %row : (!b, !f, tensor<4xf32>) -> !f
  return %exp, %tanh, %erf, %erfc, %sin, %cos, %sigmoid, %silu, %gelu, %neg, %abs, %relu, %log, %sqrt, %rsqrt,
    %tanh_gelu, %add, %sub, %mul, %pow, %div, %rem, %max, %min, %eq, %ne, %lt, %le, %gt, %ge, %select : !f, !f, !f, !f,
    !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !f, !b, !b, !b, !b, !b, !b, !f
}
