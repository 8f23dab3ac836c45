# python resnet/resnet_main.py --config_file=configs/cloud/gpu-1.yaml \
#   --data_dir=IMAGENET --model_dir=run
# The 90-epoch ResNet-50 recipe on one GPU. Precision depends on the card.
# A batch that does not fit is split into micro-batches.
# It has never been run to its end with this trainer.
resnet_depth: 50
train_epochs: 90
train_batch_size: 256
eval_batch_size: 256
num_cores: 1
