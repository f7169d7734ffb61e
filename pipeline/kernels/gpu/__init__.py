"""The GPU ops: the kernels of src/, on CUDA or OpenCL. They give the bits of the native ops."""
