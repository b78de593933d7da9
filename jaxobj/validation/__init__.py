"""Which strength a penalty should have, from the loss on rows that each fit did not see."""
