"""Reading label tables, and finding the images that their cells name."""
