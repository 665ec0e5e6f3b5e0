"""The weights of ONNX models."""

from jaxquant._io.onnx.read import read_onnx

__all__ = ["read_onnx"]
