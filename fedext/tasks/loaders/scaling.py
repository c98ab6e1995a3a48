"""Inputs scaled by the training set's statistics."""

import torch

_ROWS_AT_ONCE = 256


def standardise(train: torch.Tensor, test: torch.Tensor, axis: int) -> dict[str, list[float]]:
    """In place, give each slice along `axis` mean 0 and deviation 1 in the training set. Return what it had."""
    others = [other for other in range(train.ndim) if other != axis]
    count = train.numel() // train.shape[axis]
    # In doubles, so that the number of threads does not show, and never all at once.
    pieces = train.split(_ROWS_AT_ONCE)
    mean = sum(piece.double().sum(others, keepdim=True) for piece in pieces) / torch.tensor(count)
    squares = sum((piece - mean).square_().sum(others, keepdim=True) for piece in pieces)
    mean, sd = mean.float(), (squares / torch.tensor(count)).sqrt().float()
    sd[sd == 0] = 1
    for inputs in (train, test):
        inputs.sub_(mean).div_(sd)
    return {"means": mean.flatten().tolist(), "sds": sd.flatten().tolist()}
