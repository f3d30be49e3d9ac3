"""What the cache keeps on disk. docs/cache.md describes the formats."""
