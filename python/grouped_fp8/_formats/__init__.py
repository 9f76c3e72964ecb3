"""Formats, recipes, the storage of scales, and gates. Nothing here calls an operator."""
