"""A generator for each task of a stack, which draws what the global one would if the task trained alone."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from fedext.clients.trainer import draw_seeds
from fedext.grids.seeding import seeded

_SIGNATURE = 4  # draws in a row, which mark a place in the stream
_AT_ONCE = 2**20


class Streams:
    """A task draws its two seeds, builds its model with `build_draws` more, and trains with those that follow."""

    def __init__(self, seeds: Sequence[int], build_draws: int) -> None:
        self._seeds, self._on_gpu = seeds, list[torch.Generator]()
        self._generators, self._build_draws = [torch.Generator().manual_seed(seed) for seed in seeds], build_draws
        self.order_seeds, self.sample_seeds = zip(*map(draw_seeds, self._generators), strict=True)

    @cached_property
    def generators(self) -> list[torch.Generator]:
        for generator in self._generators:
            _raw(self._build_draws, generator)
        return self._generators

    def masks(self, count: int, shape: Sequence[int], dropped: float, like: torch.Tensor, fuses: bool) -> torch.Tensor:
        """Return dropout's factors for the first tasks.

        A GPU `fuses` dropout that is of single values and not in place, into a kernel that draws in its own way.
        """
        generators = (self.generators if like.is_cpu else self._generators_on(like.device))[:count]
        if fuses and like.is_cuda:
            ones = torch.ones(shape, dtype=like.dtype, device=like.device)
            return torch.stack([torch._fused_dropout(ones, 1 - dropped, own)[0] for own in generators])
        masks = torch.empty(count, *shape, dtype=like.dtype, device=like.device)
        for mask, generator in zip(masks.unbind(), generators, strict=True):
            mask.bernoulli_(1 - dropped, generator=generator)
        return masks.div_(1 - dropped)

    def _generators_on(self, gpu: torch.device) -> list[torch.Generator]:
        self._on_gpu = self._on_gpu or [torch.Generator(gpu).manual_seed(seed) for seed in self._seeds]
        return self._on_gpu


def draws_of(build: Callable[[], object], most: int) -> int | None:
    """Count what `build` takes from the global generator. Return None if it is more than about `most`, or reseeds."""
    with seeded(1):
        build()
        following = _raw(_SIGNATURE, torch.default_generator)
    generator, size = torch.Generator().manual_seed(1), min(most, _AT_ONCE)
    stream = _raw(_SIGNATURE - 1, generator)
    for start in range(0, most, size):
        stream = torch.cat([stream[1 - _SIGNATURE :], _raw(size, generator)])
        for place in (stream == following[0]).nonzero().flatten().tolist():
            if torch.equal(stream[place : place + _SIGNATURE], following):
                return start + int(place)
    return None


def _raw(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.empty(count, dtype=torch.int32).random_(generator=generator)
