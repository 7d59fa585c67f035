"""Random numbers from `torch.Generator`."""

from typing import Any, final

import torch

from ...aliases import Array
from ..aliases import Device
from ..base import Backend
from ..random import SEED_LIMIT, Generator


@final
class TorchGenerator(Generator):
    """Draws random numbers with torch.

    A `torch.Generator` supports one device, so `rng` seeds a new generator for each other device.
    """

    def __init__(self, backend: Backend, rng: Any) -> None:
        super().__init__(backend, type(rng) is not int)
        if type(rng) is not int and not isinstance(rng, torch.Generator):
            raise TypeError(f"expected a torch.Generator or a seed, got {type(rng).__name__}")
        self.rng: Any = rng
        if not self.has_state:
            self.rng = torch.Generator().manual_seed(self.rng)
        self.rngs_by_device: dict[Device, Any] = {self.rng.device: self.rng}

    def draw_seed(self) -> int:
        return int(torch.randint(SEED_LIMIT, (), generator=self.rng, device=self.rng.device))

    def permutation(self, length: int) -> Array:
        return torch.randperm(length, generator=self.rng, device=self.rng.device)

    def draw_like(self, distribution: str, like: Array) -> Array:
        # torch fills a tensor in memory order, and the result must not depend on `like.stride()`.
        out = torch.empty_like(like, memory_format=torch.contiguous_format)
        rng = self._get_device_rng(like.device)
        if distribution == "normal":
            return out.normal_(generator=rng)
        return out.uniform_(generator=rng)

    def _get_device_rng(self, device: Device) -> Any:
        """Return the `torch.Generator` for `device`, or None for the meta device."""
        if device not in self.rngs_by_device and device.type != "meta":
            can_reuse = self.rng.device.index is None and self.rng.device.type == device.type
            rng = self.rng if can_reuse else torch.Generator(device).manual_seed(self.draw_seed())
            self.rngs_by_device[device] = rng
        return self.rngs_by_device.get(device)
