"""From a folder of images, in any layout, to a listing of its images by split and class."""
