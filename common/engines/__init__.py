"""What runs compiled steps on devices. Each engine implements `estimator.engine`."""
