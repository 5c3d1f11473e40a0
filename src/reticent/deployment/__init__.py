"""Decentralized execution: one agent's policy as NumPy functions and as ONNX models."""
