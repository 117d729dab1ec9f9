"""Sort, top-k and sampling."""
