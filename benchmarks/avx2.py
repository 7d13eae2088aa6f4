"""Holds every library to AVX2, to show on a newer processor what an older one would do."""

import os

import numpy as np

NOTE = (
    "gptmesh, its peers and the peak's libraries are held to AVX2. For that, XLA runs without "
    "YNNPACK, which obeys no such limit. llama.cpp has no switch, and runs as it was built."
)
_XLA_FLAGS = "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type="


def environment() -> dict[str, str]:
    """The libraries read these as they load, so they count only for new processes."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    wider = [name for name in found if name.startswith(("AVX512", "X86_V4"))]
    return {
        "GPTMESH_KERNELS": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",  # Inductor's vector code follows it too.
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAGS}".strip(),
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": " ".join(wider),
    }
