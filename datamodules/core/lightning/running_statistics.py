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
            if not buffer.is_inference() and name not in module._non_persistent_buffers_set
        }
        self.copies: dict[str, Tensor] = {}
        self._versions: dict[str, tuple[Tensor, int]] = {}

    def _buffers(self) -> dict[str, Tensor]:
        buffers = {key: getattr(module, name) for key, (module, name) in self._places.items()}
        return {key: buffer for key, buffer in buffers.items() if buffer is not None}

    def copy(self) -> None:
        """Notes the present values. One fused operation does so, since it is done at every step."""
        buffers = self._buffers()
        with torch.no_grad():
            if buffers.keys() != self.copies.keys() or any(x.shape != self.copies[k].shape for k, x in buffers.items()):
                self.copies = {key: buffer.clone() for key, buffer in buffers.items()}
            elif buffers:
                torch._foreach_copy_(list(self.copies.values()), list(buffers.values()))

    def watch_validation(self) -> None:
        self._versions = {key: (buffer, buffer._version) for key, buffer in self._buffers().items()}

    def keep_what_validation_changed(self) -> None:
        """A validation does not come again with the batches around it, so what it has changed must stay."""
        for key, buffer in self._buffers().items():
            before, version = self._versions.get(key, (None, None))
            if buffer is not before or buffer._version != version:
                self.copies[key] = buffer.detach().clone()

    def restore(self, values: dict[str, Tensor]) -> None:
        for key, (module, name) in self._places.items():
            if key in values and values[key].shape == getattr(module, name).shape:
                getattr(module, name).detach().copy_(values[key])
