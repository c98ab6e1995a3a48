"""A pretend GPU. Values stay on the CPU, storages are marked as being on the GPU, and CUDA's rules are enforced.

It shows where tensors are, and nothing of kernels, speed or memory. tests/clients/test_pretend_cuda.py lists its rules.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_PROPERTIES = SimpleNamespace(name="Pretend GPU", total_memory=2**30, major=8, minor=0)
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "module_load", "view_as", "expand_as"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_TF32_DROPS = 13  # of a float32's 23 bits


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _is_on_gpu(tensor):
    return getattr(_storage(tensor), "is_on_gpu", False)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _marked(value):
    for tensor in _tensors(value):
        _storage(tensor).is_on_gpu = True
    return value


class _Rules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func.__self__.__name__, args[0], func(*args))
        if name in ("to", "cuda", "cpu"):
            return _moved(name, *args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            is_there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if is_there else kwargs["device"]
        elif is_there := name not in _MAY_MIX and any(map(_is_on_gpu, given := _tensors((args, kwargs)))):
            _refuse_mixed(name, given)
        if not is_there:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator, in {name}")
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "numpy":
            return func(*args, **kwargs).copy()
        return _marked((_through_cudnn if torch.backends.cudnn.enabled else _plainly)(func, name, args, kwargs))


def _attribute(field, tensor, value):
    if field in ("device", "is_cuda", "is_cpu", "grad") and _is_on_gpu(tensor):
        return {"device": GPU, "is_cuda": True, "is_cpu": False, "grad": _marked(value)}[field]
    return value


def _moved(name, tensor, *args, copy=False, **kwargs):
    device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2] if name == "to" else (torch.device(name), None)
    if args and isinstance(args[0], torch.Tensor):
        device = GPU if _is_on_gpu(args[0]) else args[0].device
    is_there = _is_on_gpu(tensor) if device is None else device.type == "cuda"
    moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or is_there != _is_on_gpu(tensor))
    return _marked(moved) if is_there else moved


def _refuse_mixed(name, given):
    """A GPU's tensor takes single numbers and indices from the CPU."""
    is_indexed = name in ("__getitem__", "__setitem__") and _is_on_gpu(given[0])
    is_written = name.endswith("_") and not name.endswith("__") and not _is_on_gpu(given[0])
    if is_written or (not is_indexed and any(tensor.ndim and not _is_on_gpu(tensor) for tensor in given)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _plainly(func, name, args, kwargs):
    return func(*args, **kwargs)


def _through_cudnn(func, name, args, kwargs):
    if name == "conv2d" and args[0].dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
        args = (*map(_as_tf32, args[:2]), *args[2:])
    result = func(*args, **kwargs)
    is_packed = name in _RECURRENT and not isinstance(args[5], float)
    if name in _RECURRENT and not args[7 if is_packed else 6] and result[0].requires_grad:
        result[0].register_hook(_refuse_backward)
    return result


def _as_tf32(tensor):
    mantissa, exponent = torch.frexp(tensor.detach())
    steps = 2.0 ** (24 - _TF32_DROPS)
    return tensor + (torch.ldexp((mantissa * steps).round() / steps, exponent) - tensor.detach())


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


@contextmanager
def pretend_cuda():
    """The rules hold in this thread, and in those that are started meanwhile."""
    run = threading.Thread.run

    def run_under_rules(thread):
        with _Rules():
            run(thread)

    with (
        patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda _=None: _PROPERTIES,
        ),
        patch("torch.accelerator.current_accelerator", lambda **_: None),  # Adam asks it for a stream
        patch("torch.backends.cudnn.is_acceptable", lambda _: False),  # a recurrent layer would hand it its weights
        patch.object(threading.Thread, "run", run_under_rules),
        _Rules(),
    ):
        yield
