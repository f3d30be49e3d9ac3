"""The timed search."""
