"""Signal against error, summed over any number of tensors: in all, and for each channel."""

import math

import torch

from explorer.record.quantization import LOST_DB

# These stand for no error at all, and for NaN.
BEST_DB, _WORST_DB = 150.0, -100.0
# With fewer values, a channel can be near zero by chance.
_FEWEST_VALUES = 16
# A mask's stand-in for infinity would be all of the signal.
_MASK = 1e8


def decibels(signal: float, noise: float) -> float | None:
    if not noise:
        return BEST_DB if signal else None
    if not signal or not math.isfinite(noise):
        return _WORST_DB
    return max(_WORST_DB, min(BEST_DB, 10 * math.log10(signal / noise)))


def channel_axes(value: torch.Tensor) -> set[int]:
    """A sequence's channels may be on either of its two axes."""
    return {1, 2} if value.dim() == 3 else {1} & set(range(value.dim()))


class Noise:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self._centred: Noise | None = None
        # By axis and length: for each channel its signal, noise, non-zero values and all values.
        self._channels: dict[tuple[int, int], torch.Tensor] = {}

    def add(self, wanted: torch.Tensor, got: torch.Tensor, axes: set[int] | None = None) -> None:
        """Channels are followed along `axes`."""
        if wanted.shape != got.shape:
            self._signal, self._noise = self._signal + 1, math.inf
            return
        real = wanted.abs() < _MASK
        signal = wanted.float().where(real, 0).square()
        noise = (got.float() - wanted.float()).where(real, 0).square()
        self._signal += float(signal.sum(dtype=torch.float64))
        self._noise += float(noise.sum(dtype=torch.float64))
        for axis in axes if axes and wanted.numel() else ():
            others = [each for each in range(wanted.dim()) if each != axis]
            sums = [each.sum(others, dtype=torch.float64) for each in (signal, noise, signal > 0)]
            sums.append(torch.full_like(sums[0], wanted.numel() // wanted.shape[axis]))
            key = (axis, wanted.shape[axis])
            self._channels[key] = self._channels.get(key, 0) + torch.stack(sums)

    def add_centred(self, wanted: torch.Tensor, got: torch.Tensor) -> None:
        """Also count these rows of scores without their means, which choose no answer."""
        if wanted.shape != got.shape:
            return
        real = wanted.abs() < _MASK

        def centred(rows: torch.Tensor) -> torch.Tensor:
            kept = rows.float().where(real, 0)
            return (kept - kept.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)).where(real, 0)

        self._centred = self._centred or Noise()
        self._centred.add(centred(wanted), centred(got))

    @property
    def sqnr_db(self) -> float | None:
        whole = decibels(self._signal, self._noise)
        centred = self._centred.sqnr_db if self._centred and self._centred._signal else None
        return whole if whole is None or centred is None else min(whole, centred)

    def _by_channel(self) -> list[tuple[int, torch.Tensor]]:
        """Each axis with its channels' SQNR. One that is mostly zero, as after a ReLU, has NaN."""
        found = []
        for (axis, _), (signal, noise, non_zero, count) in self._channels.items():
            sqnr = (10 * (signal / noise).log10()).nan_to_num(_WORST_DB).clamp(_WORST_DB, BEST_DB)
            is_telling = (count >= _FEWEST_VALUES) & (2 * non_zero > count)
            if is_telling.any():
                found.append((axis, sqnr.where(is_telling, math.nan)))
        return found

    def worst_channel(self) -> tuple[float, tuple[int, int]] | None:
        """Its SQNR, and its axis and position."""
        lowest = ((axis, each.nan_to_num(math.inf).min(0)) for axis, each in self._by_channel())
        return min(((float(low), (axis, int(at))) for axis, (low, at) in lowest), default=None)

    def lost_share(self) -> float:
        shares = (float((sqnr < LOST_DB).float().mean()) for _, sqnr in self._by_channel())
        return max(shares, default=0.0)
