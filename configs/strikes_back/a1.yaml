# python resnet/resnet_main.py --config_file=configs/strikes_back/a1.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# Recipe A1 of "ResNet strikes back" (Wightman, Touvron and Jégou), for which they give 80.4% top-1.
# The peak rate is 0.005. Stochastic depth rises by stage here, and by block in timm.
# It has never been run to its end with this trainer.
resnet_depth: 50
resnet_variant: torchvision
image_size: 224
eval_resize: antialiased_bicubic
eval_crop_fraction: 0.95
train_epochs: 600
train_batch_size: 2048
optimizer: lamb
base_learning_rate: 0.000625
lr_schedule: cosine
warmup_epochs: 5
weight_decay: 0.01
loss: binary_cross_entropy
bce_target_threshold: 0.2
label_smoothing: 0.1
augment_name: randaugment_timm
randaug_magnitude: 7
mixup_alpha: 0.2
cutmix_alpha: 1.0
repeated_augmentation: 3
drop_connect_rate: 0.05
