// One layer of Llama-3-8B for one new token of each sequence, over a paged cache that it appends to.
// input: x=3x4096
// input: positions=[20,0,40]
// input: slots=[84,16,56]
// input: keys=8x16x8x128
// input: values=8x16x8x128
// input: starts=[0,1,2,3]
// input: page_table=[[7,5,0],[1,0,0],[2,6,3]]
// input: lengths=[21,1,41]
!x = tensor<?x4096xbf16>
!kv = tensor<?x1024xbf16>
!wide = tensor<?x14336xbf16>
!q_heads = tensor<?x32x128xbf16>
!kv_heads = tensor<?x8x128xbf16>
!pool = tensor<?x16x8x128xbf16>
!ints = tensor<?xi32>
!norm = tensor<4096xbf16>
!square = tensor<4096x4096xbf16>
!to_kv = tensor<1024x4096xbf16>
!to_wide = tensor<14336x4096xbf16>
!from_wide = tensor<4096x14336xbf16>
func.func @main(%x: !x, %positions: tensor<?xi32>,
                %slots: !ints, %keys: !pool {opf.donate}, %values: !pool {opf.donate},
                %starts: !ints, %page_table: tensor<?x?xi32>, %lengths: !ints,
                %norm1: !norm, %wq: !square, %wk: !to_kv, %wv: !to_kv, %wo: !square,
                %norm2: !norm, %gate: !to_wide, %up: !to_wide, %down: !from_wide) -> !x {
  %h = opf.rms_norm %x, %norm1 {eps = 1.0e-5} : (!x, !norm) -> !x
  %wq_t = opf.transpose %wq {perm = [1, 0]} : (!square) -> !square
  %q = opf.matmul %h, %wq_t : (!x, !square) -> !x
  %wk_t = opf.transpose %wk {perm = [1, 0]} : (!to_kv) -> tensor<4096x1024xbf16>
  %k = opf.matmul %h, %wk_t : (!x, tensor<4096x1024xbf16>) -> !kv
  %wv_t = opf.transpose %wv {perm = [1, 0]} : (!to_kv) -> tensor<4096x1024xbf16>
  %v = opf.matmul %h, %wv_t : (!x, tensor<4096x1024xbf16>) -> !kv
  %q_heads = opf.reshape %q : (!x) -> !q_heads
  %k_heads = opf.reshape %k : (!kv) -> !kv_heads
  %v_heads = opf.reshape %v : (!kv) -> !kv_heads
  %q_turned = opf.rope %q_heads, %positions {theta = 5.0e5} : (!q_heads, tensor<?xi32>) -> !q_heads
  %k_turned = opf.rope %k_heads, %positions {theta = 5.0e5} : (!kv_heads, tensor<?xi32>) -> !kv_heads

  %keys_flat = opf.reshape %keys : (!pool) -> !kv_heads
  %keys_put = opf.put %keys_flat, %slots, %k_turned {axis = 0} : (!kv_heads, !ints, !kv_heads) -> !kv_heads
  %keys_now = opf.reshape %keys_put : (!kv_heads) -> !pool
  %values_flat = opf.reshape %values : (!pool) -> !kv_heads
  %values_put = opf.put %values_flat, %slots, %v_heads {axis = 0} : (!kv_heads, !ints, !kv_heads) -> !kv_heads
  %values_now = opf.reshape %values_put : (!kv_heads) -> !pool
  %attended = opf.paged_attention %q_turned, %keys_now, %values_now, %starts, %page_table, %lengths
      : (!q_heads, !pool, !pool, !ints, tensor<?x?xi32>, !ints) -> !q_heads
  %joined = opf.reshape %attended : (!q_heads) -> !x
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
