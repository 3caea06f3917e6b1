"""Generation, grading and statistics."""
