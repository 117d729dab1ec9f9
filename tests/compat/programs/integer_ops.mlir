// Every elementwise op on integers and on i1, with the documented corners: wrapping, and division by 0.
!i = tensor<8xi32>
!b = tensor<8xi1>
func.func @main(%x: !i, %y: !i, %a: !b, %b: !b, %small: tensor<4xi8>) -> (!i, !i, !i, !i, !i, !i, !i, !i, !i, !i, !i,
    !i, !i, !i, !i, !b, !b, !b, !b, !b, !b, !b, !i, tensor<4xi8>) {
  %neg = opf.neg %x : (!i) -> !i
  %abs = opf.abs %x : (!i) -> !i
  %relu = opf.relu %x : (!i) -> !i
  %not = opf.not %x : (!i) -> !i
  %add = opf.add %x, %y : (!i, !i) -> !i
  %sub = opf.sub %x, %y : (!i, !i) -> !i
  %mul = opf.mul %x, %y : (!i, !i) -> !i
  %pow = opf.pow %x, %y : (!i, !i) -> !i
  %div = opf.div %x, %y : (!i, !i) -> !i
  %rem = opf.rem %x, %y : (!i, !i) -> !i
  %max = opf.max %x, %y : (!i, !i) -> !i
  %min = opf.min %x, %y : (!i, !i) -> !i
  %and = opf.and %x, %y : (!i, !i) -> !i
  %or = opf.or %x, %y : (!i, !i) -> !i
  %xor = opf.xor %x, %y : (!i, !i) -> !i
  %not_a = opf.not %a : (!b) -> !b
  %a_and_b = opf.and %a, %b : (!b, !b) -> !b
  %a_or_b = opf.or %a, %b : (!b, !b) -> !b
  %a_xor_b = opf.xor %a, %b : (!b, !b) -> !b
  %a_max_b = opf.max %a, %b : (!b, !b) -> !b
  %a_min_b = opf.min %a, %b : (!b, !b) -> !b
  %le = opf.compare %x, %y {predicate = "le"} : (!i, !i) -> !b
  %select = opf.select %a, %x, %y : (!b, !i, !i) -> !i
  %wrapped = opf.add %small, %small : (tensor<4xi8>, tensor<4xi8>) -> tensor<4xi8>
  return %neg, %abs, %relu, %not, %add, %sub, %mul, %pow, %div, %rem, %max, %min, %and, %or, %xor, %not_a, %a_and_b,
    %a_or_b, %a_xor_b, %a_max_b, %a_min_b, %le, %select, %wrapped : !i, !i, !i, !i, !i, !i, !i, !i, !i, !i, !i, !i, !i,
    !i, !i, !b, !b, !b, !b, !b, !b, !b, !i, tensor<4xi8>
}
