# python resnet/resnet_main.py --config_file=configs/cloud/v3-64.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's ResNet-50 recipe on a v3-64: 91 epochs at batch 8,192.
# It has never been run to its end with this trainer.
train_steps: 14232
train_batch_size: 8192
eval_batch_size: 1024
num_cores: 64
