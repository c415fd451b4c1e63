model:
  class_path: train.multiview.MultiViewModel
  init_args:
    width: 32
    lr: 3.0e-3
data:
  class_path: datamodules.MultiViewDataModule
  init_args:
    num_frames: 13
    frame_stride: 1
    batch_size: 2
    # To train on several datasets, list them, and give each its own settings:
    # path: [data/indoor, data/driving]
    # image_size: [240, 320]
    # overrides:
    #   data/indoor: {frame_stride: 2, clip_depth: 10.0}
    #   data/driving: {cameras: [front], scale_scene: 0.1}
trainer:
  max_epochs: 20
  gradient_clip_val: 1.0
