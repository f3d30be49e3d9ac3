"""Every contact with CuPy, which is imported on first use."""
