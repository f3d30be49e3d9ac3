"""Holds candidates against float64, on tensors of our own."""
