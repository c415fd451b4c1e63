model:
  class_path: train.ugc.UGCModel
  init_args:
    text_only: false
    lr: 1.0e-3
data:
  class_path: datamodules.UGCDataModule
  init_args:
    subset: paired
    train_splits: [A_train]
    packed: true
    batch_size: 32
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
