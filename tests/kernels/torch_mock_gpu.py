"""A stand-in GPU: tensors that claim the `meta` device, and keep real values out of sight.

It is stricter than a real one. Any op but a transfer must take and give device tensors alone.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.kernels.torch_probes import tensors_in

aten = torch.ops.aten
DEVICE = torch.device("meta")

# What torch.from_numpy and Tensor.numpy do to a host tensor; none of them computes anything.
_HOST_ALIASES = (aten.lift_fresh, aten.detach, aten.resolve_conj, aten.resolve_neg)


class MisplacedError(AssertionError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise MisplacedError(f"{func} ran outside MockGpu")


class MockGpu(TorchDispatchMode):
    downloads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in _HOST_ALIASES and not isinstance(args[0], OnDevice):
            return args[0]
        with self:  # in inference mode, composite ops such as `to` arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result

        given = tensors_in((args, kwargs))
        target = kwargs.get("device") or (given[0].device if given else torch.device("cpu"))
        transfer = func is aten._to_copy.default and target != given[0].device
        if not transfer and {target, *(tensor.device for tensor in given)} != {DEVICE}:
            raise MisplacedError(f"{func} uses the host")

        args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            raise MisplacedError("reading one value stalls a GPU")
        if any(tensor.dtype == torch.float64 for tensor in tensors_in(result)):
            raise MisplacedError(f"{func} gives float64, which MPS lacks")
        if target != DEVICE:
            self.downloads += 1
            return result
        return tree_map_only(torch.Tensor, OnDevice, result)
