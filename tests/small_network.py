"""A backbone of two convolutions, for tests whose subject is not the network. As a script, the trainer with it.

A tiny run spends its time tracing, which goes by the number of layers and not by their size.
"""

from resnet import resnet_main
from resnet.catalog import backbones

NAME = "two_convolutions"
FEATURES = 32


def build(images):
    """The `early` layers are stage 3, and the `late` ones stage 4."""
    from tf_keras import layers  # Not before the trainer has set TensorFlow up.

    x = images
    for name, filters in (("early", 8), ("late", FEATURES)):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False, name=f"{name}_conv")(x)
        x = layers.BatchNormalization(name=f"{name}_bn")(x)
        x = layers.ReLU(name=f"{name}_relu")(x)
    return x


def register():
    backbones.register_backbone(NAME, build, image_size=16)


if __name__ == "__main__":
    register()
    resnet_main.main()
