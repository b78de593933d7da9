"""Solutions over a range of strengths."""
