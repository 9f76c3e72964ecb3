"""The portable backend: every operator in plain PyTorch, for the CPU and for GPUs that have no kernels here."""
