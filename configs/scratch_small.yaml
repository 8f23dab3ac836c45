resnet_depth: 10
width_multiplier: 0.375
resnetd_shortcut: true
resnet_variant: torchvision
image_size: 144
train_image_sizes: [64, 64, 96, 96, 128]
eval_crop_fraction: 0.95
eval_flip: true
train_steps: 4500
train_batch_size: 32
optimizer: adamw
base_learning_rate: 0.048
weight_decay: 0.1
label_smoothing: 0.1
steps_per_eval: 1500
