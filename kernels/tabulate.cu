// Makes a table for the other kernels out of an int64 buffer, which may hold anything.
//
// Every entry written is in bounds. The inverse scatters, which leaves entries unwritten if the
// buffer repeats an index, so it is always laid over the forward table. One block can do both in
// one launch.
#include "lookups.cuh"

template <class Index, class Lookup, bool GATHERS, bool SCATTERS>
__global__ void tabulate(const char* buffer, char* table, const void*, const i64 length) {
  const auto write = [&](bool inverse) {
    const i64 threads = (i64)gridDim.x * blockDim.x;
#pragma unroll 4
    for (i64 position = (i64)blockIdx.x * blockDim.x + threadIdx.x; position < length;
         position += threads) {
      const i64 index = Lookup::at(buffer, position, length);
      const i64 entry = inverse ? index : position;
      const Index value = inverse ? position : index;
      ((Index*)table)[entry] = value;
      if (entry < TABLE_PADDING) ((Index*)table)[length + entry] = value;
    }
  };
  if constexpr (GATHERS) write(false);
  if constexpr (GATHERS && SCATTERS) __syncthreads();
  if constexpr (SCATTERS) write(true);
}
