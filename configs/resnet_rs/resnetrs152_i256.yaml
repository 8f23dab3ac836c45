# python resnet/resnet_main.py --config_file=configs/resnet_rs/resnetrs152_i256.yaml \
#   --tpu=TPU --data_dir=gs://BUCKET/imagenet --model_dir=gs://BUCKET/run
# ResNet-RS-152 at 256 px for 350 epochs, with the paper's cosine decay. tensorflow/tpu lists 83.0% top-1.
# It has never been run to its end with this trainer.
resnet_depth: 152
use_resnetd_stem: true
resnetd_shortcut: true
replace_stem_max_pool: true
se_ratio: 0.25
image_size: 256
train_steps: 109475
train_batch_size: 4096
eval_batch_size: 200
base_learning_rate: 0.1
lr_schedule: cosine
warmup_epochs: 5
weight_decay: 4e-05
label_smoothing: 0.1
augment_name: randaugment
randaug_num_layers: 2
randaug_magnitude: 15
dropout_rate: 0.25
moving_average_decay: 0.9999
bn_momentum: 0
export_moving_average: true
