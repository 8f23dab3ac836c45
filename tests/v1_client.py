"""Classifies files with an export through a session, as TF Serving does, with none of the trainer's code."""

import json
import sys
from pathlib import Path

import tensorflow as tf


def answers(export, *paths):
    """Returns the outputs of `classify` for all the files, and those of `serving_default` for the first."""
    images = [Path(path).read_bytes() for path in paths]
    by_signature = {}
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(export)).signature_def
        for name, batch in (("classify", images), ("serving_default", images[:1])):
            outputs = {key: tensor.name for key, tensor in signatures[name].outputs.items()}
            results = session.run(outputs, {signatures[name].inputs["input"].name: batch})
            by_signature[name] = {key: values.tolist() for key, values in results.items()}
    return by_signature


if __name__ == "__main__":
    print(json.dumps(answers(*sys.argv[1:]), default=bytes.decode))
    assert not any(module.startswith("resnet") for module in sys.modules)
