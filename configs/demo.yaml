# python resnet/resnet_main.py --data_dir=demo --model_dir=runs/demo
# --data_dir=demo selects this recipe automatically. Expect 95% or more in a minute on two cores.
resnet_depth: 18
image_size: 32
train_epochs: 6
train_batch_size: 32
optimizer: adamw
base_learning_rate: 0.016
min_crop_area: 0.5
