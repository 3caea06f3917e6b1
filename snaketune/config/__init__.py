"""What a run is: the config's schema, and how it is read. Imports no torch."""
