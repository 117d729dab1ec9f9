"""Dense, packed and paged attention."""
