// Reads a JSON list of modules from standard input, and prints a list of the faults in each. It needs no GPU.
// Dawn is a second implementation of WebGPU. Unlike wgpu, it rejects a barrier in non-uniform control flow, and too
// much workgroup memory. naga is the translator through which wgpu reaches Metal.
import { readFileSync } from "node:fs";
import { translate } from "naga-wasm";
import { create } from "webgpu";

const gpu = create(["backend=null"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice();

async function dawnFault(code, hasDefaultLimits) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code });
  if (hasDefaultLimits) device.createComputePipeline({ layout: "auto", compute: { module } });
  return (await device.popErrorScope())?.message;
}

function metalFault(source) {
  try {
    return translate({ from: "wgsl", to: "msl", source, options: { langVersion: [2, 4] } }) ? undefined : "no MSL";
  } catch (error) {
    return String(error);
  }
}

const faults = [];
for (const { code, dawn, metal, hasDefaultLimits } of JSON.parse(readFileSync(0, "utf8"))) {
  faults.push([dawn && (await dawnFault(code, hasDefaultLimits)), metal && metalFault(code)].filter(Boolean));
}
process.stdout.write(JSON.stringify(faults), () => process.exit(0));
