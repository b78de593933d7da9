"""Values per example to one number: masks, weights and a single division."""
