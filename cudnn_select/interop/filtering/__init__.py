"""What `signal` and `ndimage` share: from plain arrays to a problem, and its launch."""
