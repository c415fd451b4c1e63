from transforms.camera import Camera
