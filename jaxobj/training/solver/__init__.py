"""Full-batch minimisation of an objective, and the measures of how near it came."""
