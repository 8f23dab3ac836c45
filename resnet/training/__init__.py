"""The `model_fn`: a network with its loss, optimizer and compression."""
