"""Renders loop nests for work-groups, in text that is both OpenCL C and CUDA. See `gpu.h`."""
