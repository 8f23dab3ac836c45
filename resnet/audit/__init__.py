"""What is wrong with a data set, from the frozen features of its images. It needs NumPy alone."""
