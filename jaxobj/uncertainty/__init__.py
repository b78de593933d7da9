"""How sure a prediction is, and whether that confidence is earned."""
