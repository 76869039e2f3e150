"""What computes a forward pass for inference: Paddle, or ONNX Runtime."""
