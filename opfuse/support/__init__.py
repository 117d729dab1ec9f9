"""What every layer needs: errors with locations, and element types."""
