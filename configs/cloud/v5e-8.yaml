# python resnet/resnet_main.py --config_file=configs/cloud/v5e-8.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# The 90-epoch ResNet-50 recipe on a v5e with eight chips (v5litepod-8).
# It has never been run to its end with this trainer.
resnet_depth: 50
train_epochs: 90
train_batch_size: 1024
eval_batch_size: 1024
num_cores: 8
