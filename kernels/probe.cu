// Never launched. The driver says how many clusters fit on a GPU only when asked about a kernel.
__global__ void probe() {}
