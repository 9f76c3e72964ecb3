"""Loading the library; the operators' schemas and fake kernels."""
