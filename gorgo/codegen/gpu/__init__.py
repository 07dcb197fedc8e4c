"""Loop nests to work-groups, in one text that is both OpenCL C and CUDA. See `gpu.h`."""
