"""Reads the convolutions of an ONNX model, without its external weights."""
