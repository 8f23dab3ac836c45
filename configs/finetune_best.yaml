resnet_checkpoint: timm/resnet50.a1_in1k
freeze: stage2
head_stages: [2, 3, 4]
head_layers: [batch_norm]
dropout_rate: 0.2
image_size: 224
train_image_sizes: [128, 128, 160, 160, 192]
eval_flip: true
train_epochs: 5
min_train_steps: 150
train_batch_size: 32
optimizer: adamw
base_learning_rate: 0.008
steps_per_eval: 1000
