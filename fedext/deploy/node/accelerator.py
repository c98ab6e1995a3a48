"""`device` in the `[node-config]` of `node.toml` says where a device trains.

- `"auto"`, as in a new bundle, takes a GPU if PyTorch can use one, and otherwise the CPU. If the machine shows signs of
  an NVIDIA GPU that PyTorch cannot use, `fedext deploy check` and `fedext deploy node` warn of it.
- `"cuda"` or `"cuda:N"` insists on a GPU. Without it, the check fails and the node refuses to join. This holds while
  the server is away too, and with an app of your own.
- `"cpu"` leaves any GPU alone.

[A warm node](docs/reference/warm-node.md) sets up CUDA once for each run. Flower's own node does so for each task, so
give its tasks enough steps to outweigh that. `fedext calibrate` shows the overhead.
"""

import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedext.core.errors import RunError, SettingError, cause_in
from fedext.deploy.node.findings import Finding, Grade

_NVIDIA_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/proc/driver/nvidia", "/etc/nv_tegra_release")
_GPU_SECONDS = 300.0  # a board that has just booted may load PyTorch and CUDA from an SD card


def require_device(
    node_config: Mapping[str, Any], needs: Mapping[str, Any] | None, say: Callable[[str], object]
) -> None:
    """Refuse to join without the GPU that is asked for, and warn of one that `auto` would leave idle.

    An app of the user's own may give `device` another meaning, so for it only cuda and cuda:N are binding.
    """
    wanted = device_of(node_config)
    if wanted == "cpu" or (wanted == "auto" and not _nvidia_files()) or (needs == {} and not is_gpu(wanted)):
        return
    finding = _check_accelerator_apart(wanted)
    if finding.grade is Grade.FAULT and (needs or is_gpu(wanted)):
        raise RunError(f'node.toml has device = "{wanted}", which cannot be used. {finding.text}')
    say(f"CUDA: {finding.text}" if finding.grade is Grade.OK else f"WARNING: {finding.text}")


def device_of(node_config: Mapping[str, Any]) -> str:
    return str(node_config.get("device", "auto"))


def is_gpu(wanted: str) -> bool:
    return wanted.startswith("cuda")


def _nvidia_files() -> list[Path]:
    return [path for path in map(Path, _NVIDIA_FILES) if path.exists()]


def _check_accelerator_apart(wanted: str) -> Finding:
    """Ask a process of its own, or PyTorch and a context on the GPU would stay in this one's memory for good."""
    command = [sys.executable, "-P", "-m", __name__, wanted]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_GPU_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("CUDA", Grade.FAULT, f"PyTorch did not answer in {_GPU_SECONDS:g} s. Check the GPU's driver.")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        return Finding("CUDA", Grade.FAULT, f"PyTorch failed ({cause}). Install a build for this device.")
    grade, _, text = done.stdout.splitlines()[-1].partition(" ")
    return Finding("CUDA", Grade(grade), text)


def check_accelerator(wanted: str) -> Finding:
    import torch

    from fedext.clients.torch_client import pick_device

    try:
        if (device := pick_device(wanted)).type == "cuda":
            torch.nn.Conv2d(1, 1, 1).to(device)(torch.ones(1, 1, 2, 2, device=device)).sum().backward()
            memory = torch.cuda.get_device_properties(device).total_memory / 2**30
            return Finding("CUDA", Grade.OK, f"{torch.cuda.get_device_name(device)}, {memory:.1f} GiB")
    except (SettingError, RuntimeError) as error:
        is_hidden = is_gpu(wanted) and not torch.cuda.is_available()
        return Finding("CUDA", Grade.FAULT, (is_hidden and _why_hidden(torch.__version__)) or cause_in(error))
    if wanted == "auto" and (reason := _why_hidden(torch.__version__)):
        return Finding("CUDA", Grade.WARNING, f"{reason} Until then, this device trains on its CPU.")
    return Finding("CUDA", Grade.OK, f"none; PyTorch {torch.__version__} will train on the {device.type.upper()}")


def _why_hidden(torch_version: str) -> str | None:
    """Say why PyTorch finds no GPU, if the machine has signs of one."""
    cure = "Install a build for this GPU and its driver, and put the user into the groups video and render."
    return f"There is an NVIDIA GPU, but PyTorch {torch_version} cannot use it. {cure}" if _nvidia_files() else None


if __name__ == "__main__":
    found = check_accelerator(sys.argv[1])
    print(f"\n{found.grade.value} {found.text}")
