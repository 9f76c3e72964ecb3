"""What runs an operator where the CUDA library has no kernel: Triton, or plain PyTorch."""
