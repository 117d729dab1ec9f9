"""Utilities that every layer uses: errors with locations, element types, atomic file writes and plug-in loading."""
