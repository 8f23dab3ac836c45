"""A ResNet trainer with tensorflow/tpu's flags and recipes, for current TensorFlow."""

import os

__version__ = "0.1.0"

# common/, tools/ and configs/ are sub-packages of this one. A wheel puts them here and a checkout links to them;
# a checkout made without symlinks finds them in the repository's root.
if not os.path.isdir(os.path.join(__path__[0], "common")):
    __path__.append(os.path.dirname(__path__[0]))
