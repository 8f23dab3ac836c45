# python resnet/resnet_main.py --config_file=configs/fashion_mnist.yaml --data_dir=RECORDS --model_dir=run
# RECORDS comes from tools/datasets/fashion_mnist.py. A half-width ResNet-10 with the stem for small images.
# Expect a test accuracy of about 94% in 40 minutes on two cores.
resnet_depth: 10
width_multiplier: 0.5
small_image_stem: true
resnetd_shortcut: true
resnet_variant: torchvision
image_size: 28
eval_crop_fraction: 1
eval_flip: true
mean_rgb: [0.286, 0.286, 0.286]
stddev_rgb: [0.353, 0.353, 0.353]
random_crop: false
random_shift: 2
random_erasing: 0.25
train_epochs: 14
train_batch_size: 64
optimizer: momentum
base_learning_rate: 0.3
weight_decay: 5e-4
warmup_epochs: 1
label_smoothing: 0.1
bn_refresh_batches: 30
