"""What can be set, and the rules for what was not. It imports no TensorFlow."""
