"""Restatements of a problem as an equal one, with the copies in and out."""
