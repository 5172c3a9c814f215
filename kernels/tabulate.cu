// Makes a table for the other kernels out of an int64 buffer, which may hold anything.
//
// Every entry written is in bounds. An inverse leaves entries unwritten if the buffer repeats an
// index, so it is always laid over the forward table.
#include "orders.cuh"

template <class Index, class Order, bool INVERSE>
__global__ void tabulate(const char* buffer, char* table, const void*, const i64 length) {
  const i64 position = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (position >= length) return;
  const i64 index = Order::in_bounds(__ldg(Order::table(buffer) + position), length);
  const i64 entry = INVERSE ? index : position;
  const Index value = INVERSE ? position : index;
  ((Index*)table)[entry] = value;
  if (entry < TABLE_PADDING) ((Index*)table)[length + entry] = value;
}
