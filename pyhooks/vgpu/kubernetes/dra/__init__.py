"""The driver for Dynamic Resource Allocation: a slice of any size for each ResourceClaim. See docs/dra.md."""
