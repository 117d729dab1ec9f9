#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
module {
  func.func @main(%arg0: tensor<2x3x8x8xf32>) -> tensor<2x4x2x2xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense_resource<torch_tensor_4_torch.float32_1> : tensor<4xf32>
    %cst_2 = arith.constant dense_resource<torch_tensor_4_2_3_3_torch.float32> : tensor<4x2x3x3xf32>
    %cst_3 = arith.constant dense_resource<torch_tensor_4_3_3_3_torch.float32> : tensor<4x3x3x3xf32>
    %cst_4 = arith.constant dense_resource<torch_tensor_4_torch.float32> : tensor<4xf32>
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<2x3x8x8xf32> to tensor<2x3x10x10xf32>
    %0 = tensor.empty() : tensor<2x4x4x4xf32>
    %broadcasted = linalg.broadcast ins(%cst_4 : tensor<4xf32>) outs(%0 : tensor<2x4x4x4xf32>) dimensions = [0, 2, 3] 
    %1 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded, %cst_3 : tensor<2x3x10x10xf32>, tensor<4x3x3x3xf32>) outs(%broadcasted : tensor<2x4x4x4xf32>) -> tensor<2x4x4x4xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<2x4x4x4xf32>) outs(%0 : tensor<2x4x4x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.cmpf ugt, %in, %cst : f32
      %9 = arith.select %8, %in, %cst : f32
      linalg.yield %9 : f32
    } -> tensor<2x4x4x4xf32>
    %3 = tensor.empty() : tensor<2x4x2x2xf32>
    %4 = linalg.fill ins(%cst_0 : f32) outs(%3 : tensor<2x4x2x2xf32>) -> tensor<2x4x2x2xf32>
    %5 = tensor.empty() : tensor<2x2xf32>
    %6 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%2, %5 : tensor<2x4x4x4xf32>, tensor<2x2xf32>) outs(%4 : tensor<2x4x2x2xf32>) -> tensor<2x4x2x2xf32>
    %padded_5 = tensor.pad %6 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<2x4x2x2xf32> to tensor<2x4x4x4xf32>
    %broadcasted_6 = linalg.broadcast ins(%cst_1 : tensor<4xf32>) outs(%3 : tensor<2x4x2x2xf32>) dimensions = [0, 2, 3] 
    %expanded = tensor.expand_shape %padded_5 [[0], [1, 2], [3], [4]] output_shape [2, 2, 2, 4, 4] : tensor<2x4x4x4xf32> into tensor<2x2x2x4x4xf32>
    %expanded_7 = tensor.expand_shape %cst_2 [[0, 1], [2], [3], [4]] output_shape [2, 2, 2, 3, 3] : tensor<4x2x3x3xf32> into tensor<2x2x2x3x3xf32>
    %expanded_8 = tensor.expand_shape %broadcasted_6 [[0], [1, 2], [3], [4]] output_shape [2, 2, 2, 2, 2] : tensor<2x4x2x2xf32> into tensor<2x2x2x2x2xf32>
    %7 = linalg.conv_2d_ngchw_gfchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%expanded, %expanded_7 : tensor<2x2x2x4x4xf32>, tensor<2x2x2x3x3xf32>) outs(%expanded_8 : tensor<2x2x2x2x2xf32>) -> tensor<2x2x2x2x2xf32>
    %collapsed = tensor.collapse_shape %7 [[0], [1, 2], [3], [4]] : tensor<2x2x2x2x2xf32> into tensor<2x4x2x2xf32>
    return %collapsed : tensor<2x4x2x2xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_4_torch.float32_1: "0x0400000009DD8E3D71E132BD5AE370BEA0C4293E",
      torch_tensor_4_2_3_3_torch.float32: "0x04000000DF3C313EFB24E1BBF5E1DBBD90AB283DCB4548BE409B7FBD9AB0853DD8C17FBC99C7CABC4083133ED95737BE9FBCF3BDF5A0693E751C403D96501CBD970AFA3DA932113E565321BD7512C9BDD6CE1DBD6F47AF3D3680F6BC9E780C3E26D344BE3DD6ECBD65FF373E2C4FFD3C5C69423D87C39E3D462064BDF10AC1BDF67B8A3DDEDE7FBDED68C7BD341AFF3C6685693D7657AEBCE33A23BEE3F911BDECC808BE0D10FE3DAAEC1FBEC271403ED142C03D10AE4EBEE21C333E53B06EBED38660BCBCB116BEA2A24FBE924FBF3CD70CEABD87762E3E1ABC3DBE6555483E7A9C113E9265533EFC5A8DBD39F113BEBE5920BE06B5483EA317F0BD55BEEDBC1DCF14BD6C17263DE60D46BE099E423E459732BE1A646D3E4AE1BCBD037FD7BD9FB304BD",
      torch_tensor_4_3_3_3_torch.float32: "0x0400000044FACDBD8FA463BD6D18FFBD8B77A93D99C1953C1CD986BD1E0EA0BCAD137ABB10F9283EB1EA2F3E8DB617BE4373903D0432983D9DB4963D05EFD6BC6A23453DE25B463D92CE3F3E55E03CBED39095BD9D9604BE3C2FBFBDC2C41A3DD260F03DB90615BE0B2D003EB09C243EF745C2BDA395093D6C57CABD8FD6283D34BBB6BDCD8999BDD2EB03BEF55524BE88431D3EB617C7BC9AF2AEBB8026C4BD8C5B093E0F98E1BDEF699FBDB9D519BE1EB625BEDBF42E3EFE2C18BEFBA7D9BCA52C64BD2A5E903DDED6523D3C1217BE87FB303E844E44BE24EE9B3C13B683BCEAAC36BDC14B063E7963263EF35DCD3C86358BBDC382123EF49FF73DA8940D3D349A57BD3DEF043C75A52F3EEAF7AA3C74571BBD73D926BE2A36D3BD7C540E3E6910DEBB86F951BC3576993D2EA801BE230055BCBBB45DBD9C38CE3D1F61203E6D7BF73D03ED123EF01E30BEEEEC8BBD55B0BA3CA36127BE6ED6553DD02C01BE98E4A83D877F1F3E189528BEE321253EBDE7B73DCF0C02BE44A13C3ED8AD2ABEB0AB04BEE90FC4BD0DAB1FBC018D0D3DF25567BD8DCA3ABED6FBB5BCF284153E0EBB173E5E4DC53DD4E5E43CD0DD433D1BEC17BE",
      torch_tensor_4_torch.float32: "0x040000001B9A9F3D492144BE5BC4A2BD14284FBD"
    }
  }
#-}

