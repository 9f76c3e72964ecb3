"""Training steps of a few layers in torchtitan."""
