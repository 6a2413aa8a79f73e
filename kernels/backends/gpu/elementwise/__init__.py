"""The Triton kernel for an elementwise activation."""
