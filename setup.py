import os
import re
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
[VERSION] = re.findall(r'__version__ = "(.+)"', (ROOT / "gptmesh/version.py").read_text("utf-8"))
KERNELS = runpy.run_path(str(ROOT / "gptmesh/kernels/build.py"))

JAX = ">=0.10.2,<0.13"  # gptmesh/pjrt/ and the flags that we give XLA are tested up to 0.12.
XLA = [f"jax{JAX}", "filelock"]  # JAX needs the second to limit its cache.
HARNESS = ["lm-eval>=0.4.9"]
DATASETS = ["datasets>=4"]
TEST_TOOLS = ["pytest", "pytest-xdist>=3.8", "jsonschema", "zstandard"]
PEERS = ["torch==2.13.0", "transformers>=5.27"]
FINE_TUNING_PEERS = ["peft>=0.22", "trl>=1.21"]
WANDB = ["wandb>=0.27"]  # 0.26 has no time limit on its last upload.
MLFLOW = ["mlflow-skinny>=3", "sqlalchemy", "alembic"]  # The last two are for a local store.
S3 = ["s3fs>=2024.12"]  # An extra, since it ties botocore to a few versions.
# A C compiler, for a machine that has none.
NEEDS_COMPILER = (
    sys.platform in ("linux", "darwin")
    and os.environ.get("GPTMESH_KERNELS") != "tensorflow"
    and not KERNELS["system_compiler"]()
)


class BuildWithKernels(build_py):
    """If they cannot be built, the package still installs, and says so when it runs."""

    def run(self):
        super().run()
        in_place, built = KERNELS["PACKAGE"], Path(self.build_lib, "gptmesh", "kernels")
        try:
            if not KERNELS["is_current"](in_place):
                KERNELS["build"](in_place if self.editable_mode else built)
            elif not self.editable_mode:
                for path in KERNELS["built_files"](in_place):
                    shutil.copy(path, built)
        except (KERNELS["BuildError"], OSError) as error:
            print(f"warning: the native kernels were not built: {error}", file=sys.stderr)


class WithNativeCode(Distribution):
    def has_ext_modules(self):
        return True


class WheelForAnyPython(bdist_wheel):
    """The kernels use nothing of Python's, so only the platform matters."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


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
    package_data={
        "gptmesh": ["py.typed"],
        "gptmesh.kernels": ["c/*.c", "c/*.h"],
        "gptmesh.configs": ["*.json"],
    },
    distclass=WithNativeCode,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
    setup_requires=["ziglang>=0.13"] if NEEDS_COMPILER else [],
    entry_points={"console_scripts": ["gptmesh = gptmesh.cli.main:main"]},
    install_requires=[
        "tensorflow>=2.15.1,<2.23",  # gptmesh/tf_private.py is tested up to 2.22.
        "mesh-tensorflow==0.1.21",
        "gin-config>=0.5",  # Mesh TensorFlow imports it.
        "numpy>=1.26,<2.6",  # TensorFlow 2.22 does not import with 2.6.
        "ml_dtypes>=0.3.1",
        "tokenizers>=0.20,<1",  # 1.0 has another API, and no trainers.
        "safetensors>=0.4.1",
        "huggingface_hub>=0.26",
        "pydantic>=2.7",
        "json5>=0.9.14",
        "protobuf>=4.25.8",  # Training crashes with 4.22.
        "google-crc32c>=1.6",
        'backports.zstd>=1.0; python_version < "3.14"',
        "pyarrow>=15",  # Older ones cannot verify a page's checksum.
        "tqdm>=4.66",
        "psutil>=6",
        "grpcio>=1.60",
        "ftfy>=6.1",
        "jinja2>=3.1.6",  # Older ones have holes in their sandbox.
        "gguf>=0.19",
        "fsspec>=2024.12",
    ],
    extras_require={
        "xla": XLA,
        "cuda": [*XLA, f"jax[cuda13]{JAX}; sys_platform == 'linux'"],
        "tpu": [*XLA, f"jax[tpu]{JAX}"],
        "datasets": DATASETS,
        "harness": HARNESS,
        "s3": S3,
        "gcs": ["gcsfs>=2024.12"],
        "wandb": WANDB,
        "mlflow": MLFLOW,
        "benchmarks": [*PEERS, *FINE_TUNING_PEERS, "jax", "matplotlib"],
        "test": [
            *(*TEST_TOOLS, "tensorboard", "accelerate", *DATASETS, "jax", "openai"),
            *(*PEERS, *FINE_TUNING_PEERS, *HARNESS, *WANDB, *MLFLOW, *S3, "moto[server]>=5"),
        ],
        "cross": ["ziglang>=0.13"],  # For the test that compiles the kernels for macOS.
        "lint": ["ruff", "mypy", "import-linter", "clang-format~=23.1.0", "clang-tidy~=23.1.0"],
    },
)
