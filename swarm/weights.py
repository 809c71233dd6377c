"""Telling whether two peers hold the same weights."""

import hashlib
from collections.abc import Iterable

import torch


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
