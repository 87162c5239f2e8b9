"""The slices of a machine, on disk. No other package writes a slice's files."""
