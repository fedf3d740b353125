"""What a bug report needs to know of the machine. Nothing here names the machine or its user."""

import os
import platform
import re
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from freetf.devices import device_memory
from freetf.model.precision import resolve_precision

PACKAGES = ("triton", "lightning", "transformers", "tokenizers", "datasets", "hydra-core", "numpy", "pytest")
GPU_FIELDS = "name,driver_version,memory.total,memory.used,power.limit,compute_mode,mig.mode.current"


def describe() -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    facts = {
        "freetf": _output("git", "describe", "--always", "--dirty"),
        "GPU": "none that torch can use",
        "nvidia-smi": _output("nvidia-smi", f"--query-gpu={GPU_FIELDS}", "--format=csv"),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}",
        "processor": f"{cpu[1] if cpu else platform.machine()}, {cores} cores",
        "host memory": f"{device_memory('cpu') / 1e9:.0f} GB",
        "system": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in PACKAGES),
    }
    if gpu := torch.cuda.is_available():
        first = torch.cuda.get_device_properties(0)
        facts["GPU"] = (
            f"{first.name}, {first.total_memory / 1e9:.0f} GB, capability {first.major}.{first.minor}, "
            f"{resolve_precision(torch.device('cuda'))}; the first of {torch.cuda.device_count()}"
        )
    return {"gpu": gpu, "facts": facts}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=15).stdout.strip() or "unknown"
    except OSError:
        return f"{command[0]} is absent"
    except subprocess.TimeoutExpired:
        return f"{command[0]} hangs"
