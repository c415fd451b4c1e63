model:
  class_path: train.libero.LiberoModel
  init_args:
    width: 128
    lr: 3.0e-3
data:
  class_path: datamodules.LiberoDataModule
  init_args:
    benchmark: libero_spatial
    image_size: 448
    batch_size: 32
trainer:
  max_epochs: 20
  gradient_clip_val: 1.0
