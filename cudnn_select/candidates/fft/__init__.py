"""Convolution by cuFFT: whole transforms, or overlap-save in tiles."""
