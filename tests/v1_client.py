"""Classifies files with an export through a session, as TF Serving does, with none of the trainer's code."""

import json
import sys
from pathlib import Path

import tensorflow as tf

with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signatures = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1]).signature_def
    images, answers = [Path(path).read_bytes() for path in sys.argv[2:]], {}
    for name, batch in (("classify", images), ("serving_default", images[:1])):
        outputs = {key: tensor.name for key, tensor in signatures[name].outputs.items()}
        found = session.run(outputs, {signatures[name].inputs["input"].name: batch})
        answers[name] = {key: values.tolist() for key, values in found.items()}
assert not any(module.startswith("resnet") for module in sys.modules)
print(json.dumps(answers, default=bytes.decode))
