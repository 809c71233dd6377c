"""The sparse encoding of a float32 vector: the largest values of each chunk, at two bits each.

A vector is cut into blocks, and a block into chunks. docs/sparse-rounds.md gives the bytes. Positions are
Elias-Fano coded, which takes `log2(keep_one_in) + 2` bits each, and needs no loop to write or to read.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.swarm.protocol.records import Rejected

CHUNK = 4096
BLOCK = 512 * CHUNK

_COUNT = struct.Struct("<I")
_CODE_BITS = 2  # one for the sign, and one to choose between the chunk's two magnitudes
_SMALLEST = 2.0**-100  # sums of larger values are never denormal, and devices differ in how they treat those
_LARGEST = 2.0**50  # its square still fits a float32
_MAGNITUDE_BITS = 0x7FFFF000


class TopK:
    """A `Codec` that sends one value in `keep_one_in`, which is a power of two up to 64. It encodes on the device."""

    def __init__(self, tensors: Sequence[TensorInfo], keep_one_in: int) -> None:
        self._size = sum(each.size for each in tensors)
        self._keep_one_in = keep_one_in
        whole_blocks, rest = divmod(self._size, BLOCK)
        last_block = _max_block_size(rest, keep_one_in) if rest else 0
        self.max_size = whole_blocks * _max_block_size(BLOCK, keep_one_in) + last_block

    def split(self, vector: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(vector, BLOCK)

    def take(self, piece: torch.Tensor) -> bytes:
        padding = -len(piece) % CHUNK
        rows = (torch.nn.functional.pad(piece, (0, padding)) if padding else piece).view(-1, CHUNK)
        columns = _largest_columns(rows, CHUNK // self._keep_one_in)
        chosen = rows.gather(1, columns)

        magnitudes = chosen.abs().clamp_(max=_LARGEST)
        sent = magnitudes >= _SMALLEST
        large = sent & (magnitudes > _mean_where(magnitudes, sent))
        levels = torch.cat([_mean_where(magnitudes, sent & ~large), _mean_where(magnitudes, large)], dim=1).bfloat16()
        decoded = levels.float().gather(1, large.long()).copysign_(chosen)
        rest = torch.where(sent, chosen - decoded, chosen)

        row_starts = torch.arange(0, rows.numel(), CHUNK, device=rows.device)
        positions = (columns + row_starts[:, None]).int()
        codes = 2 * large.byte() + (chosen < 0).byte()
        mask = sent.cpu().numpy()
        encoded = _write_block(
            positions.cpu().numpy()[mask],
            codes.cpu().numpy()[mask],
            levels.view(torch.int16).cpu().numpy(),
            len(piece),
            self._keep_one_in,
        )
        rows.scatter_(1, columns, rest)  # last, so that a block stays whole if memory runs out
        if padding:
            piece.copy_(rows.view(-1)[: len(piece)])
        return encoded

    def decode(self, message: bytes) -> Iterator["Entries"]:
        if len(message) > self.max_size:
            raise Rejected("oversized")
        reader = _Reader(message)
        for start in range(0, self._size, BLOCK):
            positions, values = _read_block(reader, min(BLOCK, self._size - start), self._keep_one_in)
            positions += start
            yield Entries(torch.from_numpy(positions), torch.from_numpy(values))
        if reader.bytes_left:
            raise Rejected("malformed")


class Entries(NamedTuple):
    """The `Part` for one block: its values, and their rising positions in the whole vector."""

    positions: torch.Tensor
    values: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.values)

    def add_to(self, tensors: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        """Uses one IEEE addition for each value, so every device gets the same bits. CUDA's `index_add_` would not."""
        for tensor, places, values in self._within(tensors):
            places, values = places.to(tensor.device), values.to(tensor.device)
            sums = tensor.index_select(0, places).add_(values if scale == 1 else values * scale)
            tensor.index_copy_(0, places, sums)

    def norm(self) -> float:
        return float(self.values.double().norm())

    def pattern(self, most: int) -> bytes:
        stride = max(1, self.size // most)
        return (self.positions[::stride] * self.values[::stride].sign().long()).numpy().tobytes()

    def alignment(self, parameters: Sequence[torch.Tensor]) -> tuple[float, float]:
        product = squares = 0.0
        for parameter, places, values in self._within(parameters):
            if parameter.grad is not None:
                gradient = parameter.grad.take(places.to(parameter.device)).cpu().double()
                product += float(gradient @ values.sign().double())
                squares += float(gradient @ gradient)
        return product, squares

    def _within(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each tensor that has entries, with their places in it and their values."""
        starts = list(accumulate((each.numel() for each in tensors), initial=0))
        cuts = torch.searchsorted(self.positions, torch.tensor(starts, device="cpu")).tolist()
        for tensor, start, (first, last) in zip(tensors, starts, pairwise(cuts), strict=False):
            if first < last:
                yield tensor, self.positions[first:last] - start, self.values[first:last]


def _max_block_size(size: int, keep_one_in: int) -> int:
    count = _max_count(size, keep_one_in)
    planes = (_low_bits(keep_one_in) + _CODE_BITS) * _bytes_for(count)
    return _COUNT.size + 4 * _chunks(size) + _bytes_for(count + size // keep_one_in) + planes


def _largest_columns(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's top `count` columns by magnitude, sorted. A key's low bits hold its column: no ties, no indices."""
    keys = rows.view(torch.int32) & _MAGNITUDE_BITS
    keys |= torch.arange(CHUNK, dtype=torch.int32, device=rows.device)
    if keys.is_cpu:  # NumPy selects and sorts with vector instructions, about ten times as fast as PyTorch
        array = keys.numpy()
        array.partition(CHUNK - count, axis=1)
        return torch.from_numpy(np.sort(array[:, -count:] & (CHUNK - 1), axis=1)).long()
    return (keys.topk(count, sorted=False).values & (CHUNK - 1)).sort().values.long()


def _mean_where(magnitudes: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The mean of each row's selected magnitudes, or 0 where the mask selects none."""
    return (magnitudes * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def _write_block(
    positions: NDArray[np.int32], codes: NDArray[np.uint8], levels: NDArray[np.int16], size: int, keep_one_in: int
) -> bytes:
    count = len(positions)
    low_bits = _low_bits(keep_one_in)
    high_parts = np.zeros(count + size // keep_one_in, bool)
    high_parts[(positions >> low_bits) + np.arange(count, dtype=np.int32)] = True
    fields = (positions & (keep_one_in - 1)).astype(np.uint8) << _CODE_BITS | codes
    planes = [np.packbits(fields & (1 << bit)) for bit in range(low_bits + _CODE_BITS)]
    parts = [levels.astype("<i2"), np.packbits(high_parts), *planes]
    return _COUNT.pack(count) + b"".join(part.tobytes() for part in parts)


class _Reader:
    def __init__(self, encoded: bytes) -> None:
        self._rest = np.frombuffer(encoded, np.uint8)

    @property
    def bytes_left(self) -> int:
        return len(self._rest)

    def read(self, length: int) -> NDArray[np.uint8]:
        if length > len(self._rest):
            raise Rejected("malformed")
        part = self._rest[:length]
        self._rest = self._rest[length:]
        return part

    def read_bits(self, count: int) -> NDArray[np.uint8]:
        return np.unpackbits(self.read(_bytes_for(count)), count=count)


def _read_block(reader: _Reader, size: int, keep_one_in: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    (count,) = _COUNT.unpack(reader.read(_COUNT.size).tobytes())
    if count > _max_count(size, keep_one_in):
        raise Rejected("malformed")
    levels = (reader.read(4 * _chunks(size)).view("<u2").astype(np.uint32) << 16).view(np.float32)
    if not np.isfinite(levels).all():
        raise Rejected("non_finite")
    if not ((levels == 0) | ((levels >= _SMALLEST) & (levels <= _LARGEST))).all():
        raise Rejected("malformed")

    positions = np.flatnonzero(reader.read_bits(count + size // keep_one_in).view(bool))
    if len(positions) != count:
        raise Rejected("malformed")
    fields = np.zeros(count, np.uint8)
    for bit in range(_low_bits(keep_one_in) + _CODE_BITS):
        fields |= reader.read_bits(count) * np.uint8(1 << bit)
    positions -= np.arange(count)
    positions *= keep_one_in
    positions |= fields >> _CODE_BITS
    if count and (positions[-1] >= size or (positions[1:] <= positions[:-1]).any()):
        raise Rejected("malformed")

    four_per_chunk = np.stack([levels, -levels], axis=1).ravel()
    return positions, four_per_chunk.take(positions // CHUNK * 4 + (fields & 3))


def _low_bits(keep_one_in: int) -> int:
    """The number of a position's low bits that are stored plainly: at most six, so they fit a byte with the code."""
    return keep_one_in.bit_length() - 1


def _max_count(size: int, keep_one_in: int) -> int:
    return min(size, _chunks(size) * CHUNK // keep_one_in)


def _chunks(size: int) -> int:
    return math.ceil(size / CHUNK)


def _bytes_for(bits: int) -> int:
    return math.ceil(bits / 8)
