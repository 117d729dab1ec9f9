// The head of a language model, and one token drawn for each sequence with its own settings.
// input: hidden=4x256
// input: u=[0.1,0.4,0.6,0.9]
// input: temperature=[0.0,0.5,1.0,1.0]
// input: top_k=[0,50,0,1]
// input: top_p=[1.0,1.0,0.875,0.5]
!rows = tensor<?x256xf32>
!logits = tensor<?x32000xf32>
!each = tensor<?xf32>
func.func @main(%hidden: !rows, %norm: tensor<256xf32>, %embedding: tensor<32000x256xf32>,
                %u: !each, %temperature: !each, %top_k: tensor<?xi32>, %top_p: !each) -> tensor<?xi32> {
  %normed = opf.rms_norm %hidden, %norm {eps = 1.0e-5} : (!rows, tensor<256xf32>) -> !rows
  %weights = opf.transpose %embedding {perm = [1, 0]} : (tensor<32000x256xf32>) -> tensor<256x32000xf32>
  %logits = opf.matmul %normed, %weights : (!rows, tensor<256x32000xf32>) -> !logits
  %tokens = opf.sample %logits, %u, %temperature, %top_k, %top_p
      : (!logits, !each, !each, tensor<?xi32>, !each) -> tensor<?xi32>
  return %tokens : tensor<?xi32>
}
