"""Arithmetic that keeps its digits and fuses well, with no knowledge of losses."""
