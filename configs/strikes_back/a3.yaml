# python resnet/resnet_main.py --config_file=configs/strikes_back/a3.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# Recipe A3 of "ResNet strikes back" (Wightman, Touvron and Jégou).
# The peak rate is 0.008.
# It has never been run to its end with this trainer.
resnet_depth: 50
resnet_variant: torchvision
image_size: 224
train_image_sizes: [160]
eval_resize: antialiased_bicubic
eval_crop_fraction: 0.95
train_epochs: 100
train_batch_size: 2048
optimizer: lamb
base_learning_rate: 0.001
lr_schedule: cosine
warmup_epochs: 5
weight_decay: 0.02
loss: binary_cross_entropy
bce_target_threshold: 0.2
augment_name: randaugment_timm
randaug_magnitude: 6
mixup_alpha: 0.1
cutmix_alpha: 1.0
