"""8-bit compression in hivemind's wire format."""

import numpy as np
import torch
from hivemind.compression import Uniform8BitQuantization, serialization
from hivemind.proto import runtime_pb2
from numpy.typing import NDArray

_LENGTH_SIZE = 8


class Uniform8Bit(Uniform8BitQuantization):
    """Replaces hivemind's codec, which cannot decode on NumPy 2.4, loses the mean in place, and fails on constants."""

    def quantize(
        self, tensor: torch.Tensor, allow_inplace: bool = False
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        values = tensor.float().flatten()
        deviation, mean = torch.std_mean(values, correction=0)
        width = (self.RANGE_IN_SIGMAS * deviation / self.n_bins).clamp(min=torch.finfo().tiny)
        bins = ((values - mean) / width + self.n_bins // 2).round_().clamp_(0, self.n_bins - 1).long()
        counts = torch.bincount(bins, minlength=self.n_bins)
        means = torch.bincount(bins, values.double(), self.n_bins) / counts.clamp(min=1)
        return bins.byte().numpy(), means.float().numpy()

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        buffer = serialized_tensor.buffer
        means = np.frombuffer(buffer, np.float32, int.from_bytes(buffer[:_LENGTH_SIZE], "little"), _LENGTH_SIZE)
        bins = np.frombuffer(buffer, np.uint8, offset=_LENGTH_SIZE + means.nbytes)
        values = torch.from_numpy(means[bins]).reshape(tuple(serialized_tensor.size))
        return values.to(getattr(torch, serialized_tensor.dtype))


serialization._BASE_COMPRESSION_TYPES["UNIFORM_8BIT"] = Uniform8Bit()  # a receiver looks its decoder up there
