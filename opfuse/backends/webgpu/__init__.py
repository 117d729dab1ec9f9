"""The WebGPU back end: kernels in WGSL, run through wgpu on Vulkan, Metal or Direct3D 12."""
