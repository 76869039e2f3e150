"""knover's own CPU kernels, as custom operators of ONNX Runtime. The graph of standard operators is their twin."""
