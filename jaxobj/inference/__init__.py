"""What one fit says about how sure it is."""
