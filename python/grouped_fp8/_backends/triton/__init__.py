"""The GEMMs in Triton, for GPUs that have no GEMM kernel of ours. `operators` and `tiles` do not import Triton."""
