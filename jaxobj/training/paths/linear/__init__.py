"""A shortcut for linear models, in NumPy on the columns in use. The whole problem certifies what it proposes."""
