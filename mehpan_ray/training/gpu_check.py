"""Whether PyTorch can use this process's GPU."""

import warnings

import torch

from mehpan_ray.errors import UserError
from mehpan_ray.training.cuda import configure_gpu_process


def require_visible_gpus(requested_count: int) -> None:
    if requested_count > (visible_count := torch.cuda.device_count()):
        raise UserError(
            f"--gpus is {requested_count}, but PyTorch sees {visible_count or 'none'} on this machine. "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, or give --gpus {visible_count}."
        )


def check_gpu() -> str:
    """Initialize the GPU, run an operation on it and return its name. Raises what PyTorch raises if it cannot."""
    configure_gpu_process()
    # `torch.cuda.is_available()` is true for a GPU that this build of PyTorch has no kernels for.
    with warnings.catch_warnings(action="ignore"):
        torch.ones(1, device="cuda").add_(1).item()
        return torch.cuda.get_device_name()
