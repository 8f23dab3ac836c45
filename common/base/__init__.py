"""Errors, messages, clocks and the start of TensorFlow: what every other package stands on."""
