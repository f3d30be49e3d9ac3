"""Choosing among candidates: the search, timing, checking, and the caches."""
