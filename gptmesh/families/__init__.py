"""Hugging Face's model families. A module here that defines `FAMILY` is found by itself."""

import importlib
import pkgutil

from gptmesh.config.plugins import registered
from gptmesh.families.family import Family


def built_in_families() -> dict[str, Family]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {m.FAMILY.model_type: m.FAMILY for m in modules if hasattr(m, "FAMILY")}


def families() -> dict[str, Family]:
    """By `model_type`, with those of plug-ins last."""
    return built_in_families() | registered("family")
