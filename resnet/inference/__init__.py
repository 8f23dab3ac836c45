"""Finding and running exports. Only some formats need TensorFlow."""
