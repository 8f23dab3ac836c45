# python resnet/resnet_main.py --config_file=configs/distill_resnet18.yaml --data_dir=PHOTOS --teacher=run --model_dir=small
# Distils a run of finetune_dinov2.yaml into stages 3 and 4 of a pretrained ResNet-18.
# Expect a test accuracy of about 95% on 3,000 flower photographs in 25 minutes on two cores.
needs_teacher: true
resnet_checkpoint: timm/resnet18.a1_in1k
freeze: stage2
image_size: 224
train_image_sizes: [160, 160, 192, 192]
# A random crop shows things larger than the whole photograph does, so the teacher needs fewer pixels.
teacher_image_size: 126
eval_flip: true
head_stages: [2, 3, 4]
head_pooling: avg_max
head_layers: [batch_norm, dense:256]
dropout_rate: 0.3
label_smoothing: 0
train_epochs: 7
min_train_steps: 200
train_batch_size: 32
optimizer: adamw
base_learning_rate: 0.004
backbone_lr_factor: 3
weight_decay: 0.1
steps_per_eval: 1000
