// One layer of Llama-3-8B over a batch of prompts, written with no thought of fusion.
// input: x=2x24x4096
// input: positions=24
!x = tensor<?x?x4096xbf16>
!kv = tensor<?x?x1024xbf16>
!wide = tensor<?x?x14336xbf16>
!q_heads = tensor<?x?x32x128xbf16>
!kv_heads = tensor<?x?x8x128xbf16>
!norm = tensor<4096xbf16>
!square = tensor<4096x4096xbf16>
!to_kv = tensor<1024x4096xbf16>
!to_wide = tensor<14336x4096xbf16>
!from_wide = tensor<4096x14336xbf16>
func.func @main(%x: !x, %positions: tensor<?xi32>,
                %norm1: !norm, %wq: !square, %wk: !to_kv, %wv: !to_kv, %wo: !square,
                %norm2: !norm, %gate: !to_wide, %up: !to_wide, %down: !from_wide) -> !x {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %batch = tensor.dim %x, %zero : !x
  %tokens = tensor.dim %x, %one : !x
  %h = opf.rms_norm %x, %norm1 {eps = 1.0e-5} : (!x, !norm) -> !x
  %wq_t = opf.transpose %wq {perm = [1, 0]} : (!square) -> !square
  %q = opf.matmul %h, %wq_t : (!x, !square) -> !x
  %wk_t = opf.transpose %wk {perm = [1, 0]} : (!to_kv) -> tensor<4096x1024xbf16>
  %k = opf.matmul %h, %wk_t : (!x, tensor<4096x1024xbf16>) -> !kv
  %wv_t = opf.transpose %wv {perm = [1, 0]} : (!to_kv) -> tensor<4096x1024xbf16>
  %v = opf.matmul %h, %wv_t : (!x, tensor<4096x1024xbf16>) -> !kv
  %q_heads = opf.reshape %q, %batch, %tokens : (!x, index, index) -> !q_heads
  %k_heads = opf.reshape %k, %batch, %tokens : (!kv, index, index) -> !kv_heads
  %v_heads = opf.reshape %v, %batch, %tokens : (!kv, index, index) -> !kv_heads
  %q_turned = opf.rope %q_heads, %positions {theta = 5.0e5} : (!q_heads, tensor<?xi32>) -> !q_heads
  %k_turned = opf.rope %k_heads, %positions {theta = 5.0e5} : (!kv_heads, tensor<?xi32>) -> !kv_heads
  %attended = opf.attention %q_turned, %k_turned, %v_heads {causal = "top_left"}
      : (!q_heads, !kv_heads, !kv_heads) -> !q_heads
  %joined = opf.reshape %attended, %batch, %tokens : (!q_heads, index, index) -> !x
  %wo_t = opf.transpose %wo {perm = [1, 0]} : (!square) -> !square
  %o = opf.matmul %joined, %wo_t : (!x, !square) -> !x
  %y = opf.add %x, %o : (!x, !x) -> !x

  %g = opf.rms_norm %y, %norm2 {eps = 1.0e-5} : (!x, !norm) -> !x
  %gate_t = opf.transpose %gate {perm = [1, 0]} : (!to_wide) -> !from_wide
  %gates = opf.matmul %g, %gate_t : (!x, !from_wide) -> !wide
  %up_t = opf.transpose %up {perm = [1, 0]} : (!to_wide) -> !from_wide
  %ups = opf.matmul %g, %up_t : (!x, !from_wide) -> !wide
  %opened = opf.silu %gates : (!wide) -> !wide
  %hidden = opf.mul %opened, %ups : (!wide, !wide) -> !wide
  %down_t = opf.transpose %down {perm = [1, 0]} : (!from_wide) -> !to_wide
  %mlp = opf.matmul %hidden, %down_t : (!wide, !to_wide) -> !x
  %out = opf.add %y, %mlp : (!x, !x) -> !x
  return %out : !x
}
