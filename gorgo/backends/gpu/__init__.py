"""The GPU backends: one generator of kernels, and a thin driver each for OpenCL and CUDA."""
