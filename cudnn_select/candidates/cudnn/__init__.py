"""The engines and classic algorithms of cuDNN, as candidates."""
