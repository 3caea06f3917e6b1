"""Products addressed by what made them. Imports no torch."""
