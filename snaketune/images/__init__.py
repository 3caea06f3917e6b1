"""Make container images, and run jobs in them. Imports no torch."""
