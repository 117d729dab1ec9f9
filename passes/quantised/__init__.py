"""The passes that move the decoding of quantised factors into their products."""
