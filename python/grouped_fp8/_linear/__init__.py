"""grouped_linear, its gradients and its module."""
