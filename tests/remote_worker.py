"""A real TensorFlow worker on loopback (`--serve=PORT`), and the trainer with that worker's CPU in a TPU's place."""

import sys

from resnet import resnet_main
from resnet.common.base import runtime
from tests import small_network

runtime.use_tf_keras()
tf = runtime.tensorflow()
flag, _, port = sys.argv[1].partition("=")
if flag == "--serve":
    tf.distribute.Server({"worker": [f"127.0.0.1:{port}"]}).join()
else:
    from resnet.common.devices import distribution

    distribution.tpu_strategy = lambda *_: tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
    small_network.register()
    resnet_main.main()
