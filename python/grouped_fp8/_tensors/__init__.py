"""QuantizedTensor, the quantizers, and the layouts of padded groups and of blocked scales."""
