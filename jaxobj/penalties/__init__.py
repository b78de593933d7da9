"""Parameters to a penalty: which leaves, how strongly, and the proximal map."""
