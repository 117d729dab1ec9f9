"""What several passes share: base classes, and helpers that build regions."""
