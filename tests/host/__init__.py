"""What stands in for the GPU in tests."""
