"""A copy of a model's small buffers, such as those of batch norm, from before the batches that may come again."""

import torch
from torch import Tensor, nn

LARGEST_BUFFER = 1 << 20  # elements; larger ones are constant tables, which would only cost time


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and buffer.numel() <= LARGEST_BUFFER and buffer.layout == torch.strided
            if name not in module._non_persistent_buffers_set
        }
        self.copies: dict[str, Tensor] = {}

    def copy(self) -> None:
        """Notes the present values. One fused operation does so, since it is done at every step."""
        buffers = {key: getattr(module, name) for key, (module, name) in self._places.items()}
        buffers = {key: buffer.detach() for key, buffer in buffers.items() if buffer is not None}
        if buffers.keys() != self.copies.keys() or any(x.shape != self.copies[key].shape for key, x in buffers.items()):
            self.copies = {key: buffer.clone() for key, buffer in buffers.items()}
        elif buffers:
            torch._foreach_copy_(list(self.copies.values()), list(buffers.values()))

    def restore(self, values: dict[str, Tensor]) -> None:
        for key, (module, name) in self._places.items():
            if key in values and values[key].shape == getattr(module, name).shape:
                getattr(module, name).detach().copy_(values[key])
