"""What the server of forked processes imports once. It must not start TensorFlow's runtime, which has threads."""

import gc
import importlib
import sys

gc.disable()
sys.modules["jax"] = None
for name in ("tensorflow", "tf_keras", "tests.processes"):
    importlib.import_module(name)
del sys.modules["jax"]
importlib.import_module("jax")
importlib.import_module("tests.shortcuts").take()
gc.freeze()
gc.set_threshold(50_000, 20, 100)
gc.enable()
