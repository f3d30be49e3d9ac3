"""From arrays to a launch."""
