"""The race of a whole expert layer, forward and backward."""
