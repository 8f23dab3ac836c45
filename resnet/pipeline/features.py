"""The keys of a batch of features. It has one of the first three."""

IMAGES = "images"  # NHWC in 0..255.
TRANSPOSED_IMAGES = "transposed_images"  # HWCN, which a TPU receives faster.
CACHED = "cached"  # The output of the frozen layers, as one row for each image.
POSITION = "position"  # In training: how many examples of the run come before the batch's first.
LABELLED = "labelled"  # Only where some images have no label: whether each has one.
ASKED = "asked"  # For a heat map: the class to explain.
