"""What a model is asked: one class for an image, or several tags. It needs no TensorFlow."""
