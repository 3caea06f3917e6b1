"""What is trained, and how it is saved."""
