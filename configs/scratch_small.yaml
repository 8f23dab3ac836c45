# python resnet/resnet_main.py --config_file=configs/scratch_small.yaml --data_dir=PHOTOS --model_dir=run
# Trains a narrow ResNet-10 from scratch, with progressive resizing. Its time does not depend on the number of images.
# Expect a test accuracy of about 87% on 3,000 flower photographs in 5 minutes on two cores.
resnet_depth: 10
width_multiplier: 0.25
resnetd_shortcut: true
resnet_variant: torchvision
image_size: 144
train_image_sizes: [64, 64, 96, 96, 128]
eval_crop_fraction: 0.95
eval_flip: true
train_steps: 6000
train_batch_size: 32
optimizer: adamw
base_learning_rate: 0.048
weight_decay: 0.1
label_smoothing: 0.1
min_crop_area: 0.25
steps_per_eval: 2000
