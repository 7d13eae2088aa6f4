import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
[VERSION] = re.findall(r'__version__ = "(.+)"', (ROOT / "gptmesh/__init__.py").read_text("utf-8"))

HARNESS = ["lm-eval>=0.4.9"]
TEST_TOOLS = ["pytest", "pytest-xdist", "jsonschema"]
PEERS = ["torch==2.13.0", "transformers>=4.56"]

setup(
    name="gptmesh",
    version=VERSION,
    description="Train, evaluate, sample and export GPT-style language models on Mesh TensorFlow",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE"],
    python_requires=">=3.10",
    packages=[*find_packages(include=["gptmesh", "gptmesh.*"]), "gptmesh.configs"],
    package_dir={"gptmesh.configs": "configs"},
    package_data={"gptmesh": ["py.typed"], "gptmesh.configs": ["*.json"]},
    entry_points={"console_scripts": ["gptmesh = gptmesh.cli.main:main"]},
    install_requires=[
        "tensorflow>=2.15",
        "mesh-tensorflow==0.1.21",
        "gin-config",  # Mesh TensorFlow imports it.
        "numpy>=1.26",
        "ml_dtypes",
        "tokenizers>=0.20,<1",  # 1.0 has another API, and no trainers.
        "safetensors>=0.4.1",
        "huggingface_hub>=0.26",
        "pydantic>=2.7",
        "json5",
        "google-crc32c",
        "zstandard",
        "pyarrow>=15",  # Older ones cannot verify a page's checksum.
        "tqdm",
        "psutil",
        "grpcio",
        "ftfy",
    ],
    extras_require={
        "harness": HARNESS,
        "benchmarks": [*PEERS, "jax", "matplotlib"],
        "test": [*TEST_TOOLS, "tensorboard", "accelerate", "jax", *PEERS, *HARNESS],
        "lint": ["ruff", "mypy", "import-linter"],
    },
)
