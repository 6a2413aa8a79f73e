"""The Triton kernels, for CUDA and ROCm tensors."""
