"""The minibatch loop behind `fit`."""
