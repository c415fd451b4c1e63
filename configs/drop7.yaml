# The recipe of drop7-bench's afterstate network.
seed_everything: 24301
model:
  class_path: train.drop7.Drop7Model
  init_args:
    width: 128
    blocks: 6
    lr: 2.0e-3
    weight_decay: 1.0e-4
data:
  class_path: datamodules.Drop7DataModule
  init_args:
    batch_size: 1024
    keep_explored: false
    drop_last: true
    split_method: permutation  # drop7-bench's own split
trainer:
  max_epochs: 8
  gradient_clip_val: 5.0
