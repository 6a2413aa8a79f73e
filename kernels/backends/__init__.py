"""The implementations of an `ActivationCall`: kernels, native operators and the decomposition."""
