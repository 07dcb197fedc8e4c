"""The GPU backends: one kernel generator, and a thin driver each for OpenCL and CUDA."""
