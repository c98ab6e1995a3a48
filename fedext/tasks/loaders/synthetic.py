"""This is the data of FedProx (Li et al., "Federated Optimization in Heterogeneous Networks", arXiv 1812.06127).

There are 30 owners and 10 classes, and each owner labels its inputs by a linear rule of its own. Owner k has
int(lognormal(4, 2)) + 50 examples, of which the last tenth is for testing. With the second argument of N a standard
deviation, as in the authors' code:

    u_k ~ N(0, ALPHA)    W_k, b_k ~ N(u_k, 1)    y = argmax(W_k x + b_k)
    B_k ~ N(0, BETA)     v_k ~ N(B_k, 1)         x_j ~ N(v_kj, j^-0.6)

So `BETA` sets how far the owners' inputs lie apart. `ALPHA` shifts all ten scores of an owner alike, and therefore
changes no label. Only in `synthetic:iid` do all owners share one rule, with W, b ~ N(0, 1) and v_k = 0. The seed is
fixed, and the draws are not those of the paper's files.
"""

import math

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data

_OWNERS, FEATURES, CLASSES = 30, 60, 10


def synthetic(setting: str, owners: int = _OWNERS) -> Data:
    """`setting` is "ALPHA,BETA" or "iid". The last tenth of each owner's examples is for testing."""
    is_iid = setting == "iid"
    alpha, beta = (0.0, 0.0) if is_iid else _parse(setting)
    rng = np.random.RandomState(0)  # whose stream NumPy promises to keep
    sizes = rng.lognormal(4, 2, owners).astype(int) + 50
    shared = rng.normal(size=(FEATURES + 1, CLASSES))
    spread = np.arange(1, FEATURES + 1) ** -0.6
    inputs, labels = [], []
    for size in sizes:
        model = shared if is_iid else rng.normal(rng.normal(0, alpha), 1, shared.shape)
        centre = 0 if is_iid else rng.normal(rng.normal(0, beta), 1, FEATURES)
        x = rng.normal(centre, spread, (size, FEATURES))
        inputs.append(torch.from_numpy(x).float())
        labels.append(torch.from_numpy((x @ model[:-1] + model[-1]).argmax(1)))
    is_train = np.concatenate([np.arange(size) < size * 9 // 10 for size in sizes])
    tensors, owner = (torch.cat(inputs), torch.cat(labels)), np.repeat(np.arange(owners), sizes)
    train, test = (TensorDataset(*(t[torch.from_numpy(rows)] for t in tensors)) for rows in (is_train, ~is_train))
    return Data(train, test, CLASSES, owner[is_train], owner[~is_train])


def _parse(setting: str) -> tuple[float, float]:
    try:
        alpha, beta = map(float, setting.split(","))
    except ValueError:
        alpha = beta = math.nan
    if not (0 <= alpha < math.inf and 0 <= beta < math.inf):
        raise SettingError(
            f"Write synthetic:iid, or synthetic:ALPHA,BETA with two numbers of 0 or more, not synthetic:{setting}."
        )
    return alpha, beta
