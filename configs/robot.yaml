model:
  class_path: train.robot.RobotModel
  init_args:
    width: 256
    lr: 1.0e-3
data:
  class_path: datamodules.RobotDataModule
  init_args:
    windows:
      action: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
    image_size: 64
    normalize: mean_std
    batch_size: 32
trainer:
  max_epochs: 20
  gradient_clip_val: 1.0
