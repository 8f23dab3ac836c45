# python resnet/resnet_main.py --config_file=configs/finetune_dinov2.yaml --data_dir=PHOTOS --model_dir=run
# Trains a linear head on the cached class token and mean patch token of a frozen DINOv2-small.
# Expect a test accuracy of about 97% on 3,000 flower photographs in under five minutes on two cores.
resnet_checkpoint: facebook/dinov2-small
freeze: backbone
image_size: 182
eval_crop_fraction: 0.95
train_epochs: 30
min_train_steps: 400
train_batch_size: 128
# With few images, Adam and label smoothing each cost a point: they rely on features that hardly vary.
optimizer: momentum
base_learning_rate: 0.005
weight_decay: 0.2
label_smoothing: 0
steps_per_eval: 100000
