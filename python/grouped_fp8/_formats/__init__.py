"""Recipes, scale storage, QuantizedTensor, the quantizers, scale layouts and gates."""
