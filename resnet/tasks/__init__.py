"""What a model is asked, and how its answers are scored. Importing it does not load TensorFlow."""
