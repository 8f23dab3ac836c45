# python resnet/resnet_main.py --config_file=configs/cloud/v2-128.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's ResNet-50 recipe on a v2-128 with LARS: 91 epochs at batch 16,384.
# It has never been run to its end with this trainer.
train_steps: 7116
train_batch_size: 16384
eval_batch_size: 1024
num_cores: 128
enable_lars: true
label_smoothing: 0.1
