# python resnet/resnet_main.py --config_file=configs/cloud/v3-32.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's ResNet-50 recipe on a v3-32: 91 epochs at batch 4,096.
# It has never been run to its end with this trainer.
train_steps: 28464
train_batch_size: 4096
eval_batch_size: 1024
num_cores: 32
