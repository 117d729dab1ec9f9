"""The translation of each StableHLO op, for import-stablehlo."""
