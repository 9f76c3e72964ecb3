"""Training steps of a few layers in Megatron-Core."""
