"""What consumes an objective: optax wrappers, a full-batch solver and a minibatch loop."""
