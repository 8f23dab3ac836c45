# python resnet/resnet_main.py --config_file=configs/finetune_dinov2.yaml --data_dir=PHOTOS --model_dir=run
# One pass through a frozen DINOv2-small, then a linear head on its class token and mean patch.
resnet_checkpoint: facebook/dinov2-small
freeze: backbone
image_size: 168
eval_crop_fraction: 0.95
train_epochs: 20
min_train_steps: 300
train_batch_size: 128
optimizer: adamw
base_learning_rate: 0.004
weight_decay: 0.05
steps_per_eval: 100000
