"""What networks and classes exist, known without TensorFlow."""
