# python resnet/resnet_main.py --config_file=configs/finetune_fast.yaml --data_dir=PHOTOS --model_dir=run
# Trains a small head on cached features from the last three stages of a frozen ResNet-18.
# Expect a test accuracy of about 92% on 3,000 flower photographs in a minute on two cores.
resnet_checkpoint: timm/resnet18.a1_in1k
freeze: backbone
image_size: 176
head_stages: [2, 3, 4]
head_pooling: avg_max
head_layers: [batch_norm, dense:256]
dropout_rate: 0.5
train_epochs: 12
min_train_steps: 200
train_batch_size: 128
optimizer: adamw
base_learning_rate: 0.002
weight_decay: 1
bn_refresh_batches: 0
steps_per_eval: 100000
