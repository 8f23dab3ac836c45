"""What names and label cells mean, and the settings that say how to read them."""
