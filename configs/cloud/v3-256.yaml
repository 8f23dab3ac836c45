# python resnet/resnet_main.py --config_file=configs/cloud/v3-256.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's ResNet-50 recipe on a v3-256 with LARS: 91 epochs at batch 32,768.
# It has never been run to its end with this trainer.
train_steps: 3558
train_batch_size: 32768
eval_batch_size: 1024
num_cores: 256
enable_lars: true
label_smoothing: 0.1
