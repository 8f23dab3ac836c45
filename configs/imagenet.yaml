# python resnet/resnet_main.py --config_file=configs/imagenet.yaml --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's 90-epoch ResNet-50 recipe on any device: where batch 1,024 does not fit, it is split into micro-batches.
# Its schedule and steps match tensorflow/tpu's figures, but it has never been run to its end here.
resnet_depth: 50
train_steps: 112590
train_batch_size: 1024
optimizer: momentum
base_learning_rate: 0.1
lr_schedule: step
weight_decay: 1e-4
