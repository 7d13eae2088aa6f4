"""Published specifications of accelerators. docs/planning.md names their sources."""

from typing import NamedTuple

DEVICES_PER_NODE = 8
# Assumed shares of the published speeds. An H100's best matmul reaches 80% of its peak.
SUSTAINED_FLOPS = 0.7
SUSTAINED_BANDWIDTH = 0.8


class Accelerator(NamedTuple):
    """The SXM model. FLOP/s are without sparsity or TF32, and links are bytes a second one way."""

    gibibytes: int
    flops: float
    half_flops: float
    memory_bandwidth: float
    nvlink: float
    network: float  # Of the adapter that each device usually has to itself.
    pcie: float


PUBLISHED = {
    "a100-40gb": Accelerator(40, 19.5e12, 312e12, 1.555e12, 300e9, 25e9, 31e9),
    "a100-80gb": Accelerator(80, 19.5e12, 312e12, 2.039e12, 300e9, 25e9, 31e9),
    "h100": Accelerator(80, 67e12, 989e12, 3.35e12, 450e9, 50e9, 63e9),
    "h200": Accelerator(141, 67e12, 989e12, 4.8e12, 450e9, 50e9, 63e9),
    "b200": Accelerator(180, 80e12, 2250e12, 8e12, 900e9, 50e9, 63e9),
}
