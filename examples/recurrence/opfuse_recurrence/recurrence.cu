// Steps compose: a chunk of them takes h to scale * h + shift. Each thread finds that map for its own chunk,
// applies the maps of the chunks before it to get its first h, and then runs its chunk again to store each h.
constexpr int LANES = 32, CHUNKS = 8;

__device__ void kernel(const Args& args) {
  using T = decltype(args.a(0, 0, 0));  // float, also for f16 and bf16
  __shared__ T scales[CHUNKS][LANES], shifts[CHUNKS][LANES];
  const int lane = threadIdx.x % LANES, chunk = threadIdx.x / LANES;
  const i64 groups = (args.channels + LANES - 1) / LANES, length = (args.steps + CHUNKS - 1) / CHUNKS;
  const i64 row = blockIdx.x / groups, channel = blockIdx.x % groups * LANES + lane;
  const i64 first = chunk * length, last = channel < args.channels ? min(first + length, args.steps) : 0;

  T scale = 1, shift = 0;
#pragma unroll 8
  for (i64 t = first; t < last; ++t) {
    const T a = args.a(row, t, channel);
    scale *= a;
    shift = a * shift + args.b(row, t, channel);
  }
  scales[chunk][lane] = scale;
  shifts[chunk][lane] = shift;
  __syncthreads();

  T h = 0;
  for (int before = 0; before < chunk; ++before) h = scales[before][lane] * h + shifts[before][lane];
  for (i64 t = first; t < last; ++t) {
    h = args.a(row, t, channel) * h + args.b(row, t, channel);
    args.out.store(h, row, t, channel);
  }
}
