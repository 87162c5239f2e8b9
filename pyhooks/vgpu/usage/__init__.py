"""What the slices of a machine are using, and what finished ones used."""
