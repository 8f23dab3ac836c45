# python resnet/resnet_main.py --config_file=configs/cloud/randaugment-32.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# tensorflow/tpu's ResNet-50 recipe with RandAugment on 32 cores: 180 epochs at batch 4,096.
# It has never been run to its end with this trainer.
resnet_depth: 50
train_steps: 56304
train_batch_size: 4096
eval_batch_size: 1024
num_cores: 32
augment_name: randaugment
randaug_num_layers: 2
randaug_magnitude: 9
