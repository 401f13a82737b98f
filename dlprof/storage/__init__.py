"""Cache folders, the sample cache on disk, and access to object storage."""
