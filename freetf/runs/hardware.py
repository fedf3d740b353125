"""What a GPU can do at best, for MFU."""

import torch

# Dense bf16 TFLOP/s by the vendor's datasheets; the first name found in the device's own wins.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for kind, peak in _PEAKS.items() if kind in name), None)
