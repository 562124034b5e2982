// Puts a wave together from many places in pinned memory, and from what storage wrote to the GPU.

struct Move {
  i64 source, target, nbytes;
};

struct alignas(16) Unit {
  u64 low, high;
};

extern "C" __global__ void gather(const Move* moves, i64 count, u8* input) {
  constexpr u32 LOADS = 4;  // in flight per thread, to cover the latency of PCIe
  for (i64 row = blockIdx.x; row < count; row += gridDim.x) {
    const Move move = moves[row];
    const u32 skew = move.target % sizeof(Unit);
    const Unit* source = (const Unit*)(move.source - skew);
    Unit* target = (Unit*)(input + move.target - skew);
    const u32 units = (skew + move.nbytes + sizeof(Unit) - 1) / sizeof(Unit);
    for (u32 first = threadIdx.x; first < units; first += LOADS * blockDim.x) {
      Unit held[LOADS];
#pragma unroll
      for (u32 i = 0; i < LOADS; ++i) held[i] = source[min(first + i * blockDim.x, units - 1)];
#pragma unroll
      for (u32 i = 0; i < LOADS; ++i) {
        if (first + i * blockDim.x < units) target[first + i * blockDim.x] = held[i];
      }
    }
  }
}
