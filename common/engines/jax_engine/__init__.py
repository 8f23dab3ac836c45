"""The JAX engine. `replicas`, which runs steps, and the modules that it imports need nothing but JAX."""
