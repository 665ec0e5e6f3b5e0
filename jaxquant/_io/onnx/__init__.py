"""The weights of ONNX models."""
