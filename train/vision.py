"""The small picture encoder of the robot models."""

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate


def convolutions(channels: int = 3) -> list[nn.Module]:
    """Layers that give 32 channels at a sixteenth of a picture's size."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    return layers


def shrink(pictures: Tensor, side: int) -> Tensor:
    """`(B, C, H, W)` as a square of `side`. MPS lacks adaptive pooling, so this pools by a whole factor first."""
    factors = [max(1, size // side) for size in pictures.shape[-2:]]
    if factors != [1, 1]:
        pictures = avg_pool2d(pictures, factors)
    return pictures if pictures.shape[-2:] == (side, side) else interpolate(pictures, (side, side), mode="bilinear")
