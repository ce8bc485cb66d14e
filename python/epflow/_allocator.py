"""Allocating outputs, which is most of a small call's host time."""

from torch import Tensor

from ._torch_private import Allocator, current_gpu, empty_on_cpu, empty_on_current_gpu


def allocator_for(like: Tensor) -> Allocator:
    """Gives an allocator for the tensor's device. It also serves fake tensors.

    Inductor's allocators skip the argument parser and the dispatcher, and give ordinary tensors;
    those from DLPack's allocator would ignore `record_stream`.
    """
    if type(like) is Tensor:
        if like.is_cuda:
            if empty_on_current_gpu and like.get_device() == current_gpu():
                return empty_on_current_gpu
        elif empty_on_cpu and like.is_cpu:
            return empty_on_cpu
    return lambda sizes, strides, dtype: like.new_empty_strided(sizes, strides, dtype=dtype)
