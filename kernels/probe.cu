// This kernel is never launched. The driver reports how many clusters fit on a GPU only when it is
// asked about some kernel.
__global__ void probe() {}
