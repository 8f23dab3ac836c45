"""A real TensorFlow worker on loopback (`serve PORT`), and the trainer with that worker's CPU in a TPU's place."""

import sys

from resnet import resnet_main
from resnet.common.base import runtime

runtime.use_tf_keras()
tf = runtime.tensorflow()
if sys.argv[1] == "serve":
    tf.distribute.Server({"worker": [f"127.0.0.1:{sys.argv[2]}"]}).join()
else:
    from resnet.common.devices import distribution

    distribution.tpu_strategy = lambda *_: tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
    resnet_main.main()
