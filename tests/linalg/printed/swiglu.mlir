#map = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, 0)>
#map2 = affine_map<(d0, d1, d2) -> (d2)>
#map3 = affine_map<(d0, d1, d2) -> (d1, d2)>
module {
  func.func @main(%arg0: tensor<?x?x8xf32>) -> tensor<?x?x8xf32> {
    %true = arith.constant true
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %cst_0 = arith.constant 1.000000e+00 : f32
    %cst_1 = arith.constant dense_resource<torch_tensor_8_torch.float32_2> : tensor<8xf32>
    %cst_2 = arith.constant dense_resource<torch_tensor_8_16_torch.float32> : tensor<8x16xf32>
    %cst_3 = arith.constant dense_resource<torch_tensor_16_8_torch.float32_1> : tensor<16x8xf32>
    %cst_4 = arith.constant dense_resource<torch_tensor_16_torch.float32> : tensor<16xf32>
    %cst_5 = arith.constant dense_resource<torch_tensor_16_8_torch.float32> : tensor<16x8xf32>
    %cst_6 = arith.constant 1.000000e-05 : f64
    %cst_7 = arith.constant dense_resource<torch_tensor_8_torch.float32_1> : tensor<8xf32>
    %cst_8 = arith.constant dense_resource<torch_tensor_8_torch.float32> : tensor<8xf32>
    %cst_9 = arith.constant 8.000000e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x?x8xf32>
    %dim_10 = tensor.dim %arg0, %c1 : tensor<?x?x8xf32>
    %0 = tensor.empty(%dim, %dim_10) : tensor<?x?x1xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<?x?x1xf32>) -> tensor<?x?x1xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0 : tensor<?x?x8xf32>) outs(%1 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.addf %in, %out : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x1xf32>
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%2 : tensor<?x?x1xf32>) outs(%0 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.divf %in, %cst_9 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x1xf32>
    %4 = arith.index_cast %dim : index to i64
    %5 = arith.index_cast %dim_10 : index to i64
    %6 = arith.cmpi sge, %4, %c0_i64 : i64
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %7 = arith.cmpi sge, %5, %c0_i64 : i64
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    %8 = tensor.empty(%dim, %dim_10) : tensor<?x?x8xf32>
    %9 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel"]} outs(%8 : tensor<?x?x8xf32>) {
    ^bb0(%out: f32):
      %41 = linalg.index 0 : index
      %42 = linalg.index 1 : index
      %43 = arith.cmpi eq, %dim, %c1 : index
      %44 = arith.select %43, %c0, %41 : index
      %45 = arith.cmpi eq, %dim_10, %c1 : index
      %46 = arith.select %45, %c0, %42 : index
      %extracted = tensor.extract %3[%44, %46, %c0] : tensor<?x?x1xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x?x8xf32>
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    %10 = tensor.empty(%dim, %dim_10) : tensor<?x?x8xf32>
    %11 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0, %9 : tensor<?x?x8xf32>, tensor<?x?x8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.subf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %12 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%11, %11 : tensor<?x?x8xf32>, tensor<?x?x8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.mulf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %13 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction"]} ins(%12 : tensor<?x?x8xf32>) outs(%1 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.addf %in, %out : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x1xf32>
    %14 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%13 : tensor<?x?x1xf32>) outs(%0 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.divf %in, %cst_9 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x1xf32>
    %15 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%14 : tensor<?x?x1xf32>) outs(%0 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.truncf %cst_6 : f64 to f32
      %42 = arith.addf %in, %41 : f32
      linalg.yield %42 : f32
    } -> tensor<?x?x1xf32>
    %16 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%15 : tensor<?x?x1xf32>) outs(%0 : tensor<?x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = math.rsqrt %in : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x1xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    %17 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel"]} outs(%8 : tensor<?x?x8xf32>) {
    ^bb0(%out: f32):
      %41 = linalg.index 0 : index
      %42 = linalg.index 1 : index
      %43 = arith.cmpi eq, %dim, %c1 : index
      %44 = arith.select %43, %c0, %41 : index
      %45 = arith.cmpi eq, %dim_10, %c1 : index
      %46 = arith.select %45, %c0, %42 : index
      %extracted = tensor.extract %16[%44, %46, %c0] : tensor<?x?x1xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x?x8xf32>
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    %18 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%11, %17 : tensor<?x?x8xf32>, tensor<?x?x8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.mulf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %19 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%18, %cst_8 : tensor<?x?x8xf32>, tensor<8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.mulf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %20 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%19, %cst_7 : tensor<?x?x8xf32>, tensor<8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.addf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %21 = tensor.empty() : tensor<8x16xf32>
    %transposed = linalg.transpose ins(%cst_5 : tensor<16x8xf32>) outs(%21 : tensor<8x16xf32>) permutation = [1, 0] 
    %22 = arith.cmpi sge, %4, %c0_i64 : i64
    cf.assert %22, "negative values not allowed in new dimensions"
    %23 = tensor.empty(%dim) : tensor<?x8x16xf32>
    %24 = linalg.generic {indexing_maps = [#map3, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%transposed : tensor<8x16xf32>) outs(%23 : tensor<?x8x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x8x16xf32>
    %25 = tensor.empty(%dim, %dim_10) : tensor<?x?x16xf32>
    %26 = linalg.fill ins(%cst : f32) outs(%25 : tensor<?x?x16xf32>) -> tensor<?x?x16xf32>
    %27 = linalg.batch_matmul ins(%20, %24 : tensor<?x?x8xf32>, tensor<?x8x16xf32>) outs(%26 : tensor<?x?x16xf32>) -> tensor<?x?x16xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%27, %cst_4 : tensor<?x?x16xf32>, tensor<16xf32>) outs(%25 : tensor<?x?x16xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.addf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x16xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%28 : tensor<?x?x16xf32>) outs(%25 : tensor<?x?x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %41 = arith.negf %in : f32
      %42 = math.exp %41 : f32
      %43 = arith.addf %42, %cst_0 : f32
      %44 = arith.divf %cst_0, %43 : f32
      linalg.yield %44 : f32
    } -> tensor<?x?x16xf32>
    %30 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%29, %28 : tensor<?x?x16xf32>, tensor<?x?x16xf32>) outs(%25 : tensor<?x?x16xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.mulf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x16xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    %transposed_11 = linalg.transpose ins(%cst_3 : tensor<16x8xf32>) outs(%21 : tensor<8x16xf32>) permutation = [1, 0] 
    cf.assert %22, "negative values not allowed in new dimensions"
    %31 = linalg.generic {indexing_maps = [#map3, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%transposed_11 : tensor<8x16xf32>) outs(%23 : tensor<?x8x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x8x16xf32>
    %32 = linalg.batch_matmul ins(%20, %31 : tensor<?x?x8xf32>, tensor<?x8x16xf32>) outs(%26 : tensor<?x?x16xf32>) -> tensor<?x?x16xf32>
    %33 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%30, %32 : tensor<?x?x16xf32>, tensor<?x?x16xf32>) outs(%25 : tensor<?x?x16xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.mulf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x16xf32>
    %34 = tensor.empty() : tensor<16x8xf32>
    %transposed_12 = linalg.transpose ins(%cst_2 : tensor<8x16xf32>) outs(%34 : tensor<16x8xf32>) permutation = [1, 0] 
    cf.assert %22, "negative values not allowed in new dimensions"
    %35 = tensor.empty(%dim) : tensor<?x16x8xf32>
    %36 = linalg.generic {indexing_maps = [#map3, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%transposed_12 : tensor<16x8xf32>) outs(%35 : tensor<?x16x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x16x8xf32>
    %37 = linalg.fill ins(%cst : f32) outs(%10 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %38 = linalg.batch_matmul ins(%33, %36 : tensor<?x?x16xf32>, tensor<?x16x8xf32>) outs(%37 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %39 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%38, %cst_1 : tensor<?x?x8xf32>, tensor<8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.addf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    %40 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0, %39 : tensor<?x?x8xf32>, tensor<?x?x8xf32>) outs(%10 : tensor<?x?x8xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %41 = arith.addf %in, %in_13 : f32
      linalg.yield %41 : f32
    } -> tensor<?x?x8xf32>
    return %40 : tensor<?x?x8xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_8_torch.float32_2: "0x040000008CB5233E703C983CB8BBF1BDB8466B3EAC60D13D5A5742BE6203753E5266423E",
      torch_tensor_8_16_torch.float32: "0x04000000420A72BEB03B5D3DA8A90FBE503E64BEFA7A603ED03F26BED0FBE8BC48AF923DE07D023CFA412CBE2CEE4EBE980D4C3E30BF263D4662543EA8A4ABBDF8CF963D182A6ABD602736BC52EA1BBEAC28AD3D80E0A13D40FDA8BBC04C66BD58CE1DBE1409313E94923EBEACBFD13D6C29ACBD0C06F7BDE0F4373D22FB04BE40EF6B3D1018493DCA133EBE987E2A3D6413DA3D5CAACA3D58E600BD9ADD51BE90DA1DBD50D2B13D2CD1BABD7458C23D867C2A3EBAAB05BE8093213B24B6D33D9084A03C9012AB3C70B9FF3CFA4049BEE0F2A03CB445313E64AF663ED876163E1838093D7C1CEF3DDC13F9BDEC2454BECA235CBE5A637F3E8E81223EB2F430BEF450C83DAA52413EC2E67F3E58D85F3E4456463EF0C26ABDA0AEB3BD4230523E0A750F3E300E1ABEFE25663E9060F73D008E0B3E6A7420BE88E4923DEC7CB3BDFC06483E584238BDF853C73D80E2353DF8D6D93DE0FDADBDF4A2F93DFECE32BE8846673D20352DBEBA8D7CBE10954DBEB61A4A3E50810A3EE82E703E48164D3EA09E64BECEB32EBEE87525BD324126BEF8C3313EBA8941BE38CEF9BDC45177BEC65711BEE28D523E429A513E2441373E22AA453EBAA1633EB01A83BDF447E13D0414643E1461A93DCAEA7F3E18C7043E58241F3E2C32B3BDF4ABF53D2054EB3C888C74BD4A4F10BE56A50FBEB2FC44BE4EDC2B3E96FF353EA016E9BCC42414BE22DD453E",
      torch_tensor_16_8_torch.float32_1: "0x04000000129DA2BE61A22BBE9783763EC23316BB33F333BE9DB78ABE4668A9BE24C898BE97DE92BD4F8B463EA4BB433EB094AEBE4ED5613E3BA68DBED01399BDF9CB12BEE6778BBDD42A8EBD0C70A2BE884C9CBE439B62BD88D2953B0F7724BE3361083E8FEDA2BEC476C3BC22319F3E34AC13BE0576A33E191D033EE55CA3BE970F653EEA1B27BDD59D21BEB1C0903EE64792BEE6641B3D619997BDA844813E4A1FCA3D26F62D3EE2B6FF3D4E1FAEBD044798BDB72C95BE252B443EB3B98F3E42B7773ECD5F7FBED22C813CA2367FBEEB4B47BE40F652BE2773F73D5DBE57BEEDC1FCBB42AF733CE360693E0ED688BE428B78BED03852BE28677D3EE62302BE11B0983E79EA023EC25F373D487B2CBB01238FBDD6B1353DD656A5BD4ACE22BB43C6383D21988DBE7FC13DBEFB2B923ED8E792BE13F9CFBC4312B33E23C8023EB401243C87DF9CBE9058333EC4EF80BE288ACDBD95F0F2BD147456BDFF717D3B5D4E953E33C9343D4123A23EAC765D3ECAE264BE3660223E78EC7FBEEB7019BEB3F7D43DA915EF3D48CE873E8C17E9BDF25E143AD3623A3EF80FAFBE9CDF823E5FB095BE6EAC9F3BE83576BD0DAD3EBE73673F3D33B0953E76A9D3BDB2F056BE5DE505BEC16AB3BE0D6C233EC1DF2DBE5D9A71BE2C9250BE0528503EE5B93F3EB1EF8A3EDE51033E0AD0F1BD9257CABD04EAD53DDECD943EF8DEC43D034C2BBEAA2F2ABE",
      torch_tensor_16_torch.float32: "0x04000000714EFDBD0C5E94BEB0059ABDB5C69A3D16DB6BBE02A394BC3595813EE4DE14BD5DFD203C86DCF9BC2E8A923DCF32663E4A78AB3E30EA653EB9DCAB3E4477D1BC",
      torch_tensor_16_8_torch.float32: "0x0400000022792DBB9C36423EB1FC94BE1D3885BED6700BBEAB2AC23D578AE5BB40878F3EDE8300BD9799BF3D5DD3DABD1B548EBDC2EFACBE90C56FBE9F3D15BE4C94563C6B200F3E403B593EDE7075BE86A71DBEA77F033EF750963EE70395BD7A75873E1E6B69BD353C193DA1E8A33E20EDA7BEC5EA63BEAC4FB7BD661F0DBE9E669C3E85AA6ABE86A826BE53EF7CBE2089A9BE2D5653BE979A9B3E5E8C213E5F782F3E4952983C7B9C39BE6E01753D4D04A9BE68CC82BE4CA43ABE876C643E5D45543EF68F20BEF20251BCB38B673E12F5B33ECBAF0F3EA6A2433DF2BD723E522B55BE70ED863D65588CBE8AEC7ABEF2053BBE10D0233EFD98113E5B7456BEB8BFDA3DC5BF463E43C836BDCF2B5D3CAAC5A73DAE99603E4ED0AD3E6D7F8BBE1CAD04BEE7480E3EC4FB953E3C869D3E40B99F3E171A903D49699DBE2838053D4B7E62BEA4B3A8BE96D5A03ECBA3893E6492B4BEEC86873DC6F473BD5C4F6EBDC7B925BE65390B3ED06F56BE61B8043EFD15373E2B96813ECB5E073E4529B3BE76DA6ABE77C5343EE58C973DD5358DBE0B7850BE374BAA3EB8F2733EA3DB1DBE3F3DB6BD4D70ACBE123CD0BB775188BE67A18BBEE4959FBCEA6E593D0B4414BE5DD3563E8F505CBE6440A43EE51A783E88A698BE2536B4BD67B0823C8F49533D86BBAB3DFF120E3E4A7DAD3C2AA630BE0E502B3E81A4ADBE2E9556BE1842B5BD975A30BE",
      torch_tensor_8_torch.float32_1: "0x040000000000000000000000000000000000000000000000000000000000000000000000",
      torch_tensor_8_torch.float32: "0x040000000000803F0000803F0000803F0000803F0000803F0000803F0000803F0000803F"
    }
  }
#-}

