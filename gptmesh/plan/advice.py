"""What to tell someone whose model does not fit."""

import json
import shlex

from gptmesh.config import Config
from gptmesh.model.weights import count_parameters
from gptmesh.plan import units
from gptmesh.plan.cost import FLOAT
from gptmesh.plan.estimate import Estimate, Planner
from gptmesh.plan.hardware import Hardware, cpu_cluster
from gptmesh.plan.search import best_layouts, changes, make_fit

_MOST_DEVICES = 4096


def flags(before: Config, after: Config) -> list[str]:
    """The arguments that turn one config into the other."""
    return [
        word
        for key, value in changes(before, after).items()
        for word in ("--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    ]


def how_to_fit(given: Config, estimate: Estimate) -> str:
    """The least change that will do: of settings, else of layout, else of the number of devices."""
    config, hardware = estimate.config, estimate.hardware
    found = _first_that_fits([make_fit(Planner(config, hardware), config)])
    found = found or _fitting_layout(config, hardware, config.n_devices)
    if found:
        needs = units.size(found.peak)
        return f"With {shlex.join(flags(given, found.config))} it needs about {needs}."
    if hardware.shared_cores is not None:
        hardware = cpu_cluster(hardware.memory)
    devices = 2 ** (1 if estimate.hardware.shared_cores else config.n_devices.bit_length())
    least = FLOAT * (count_parameters(config) + count_parameters(config, trainable_only=True))
    while devices <= _MOST_DEVICES:
        worth_searching = least / devices + hardware.runtime < hardware.memory
        if worth_searching and (found := _fitting_layout(config, hardware, devices)):
            kind = "processes" if hardware.is_cpu else "devices"
            return (
                f"It fits on {devices} {kind} with that much memory each, with "
                f"{shlex.join(flags(given, found.config))}."
            )
        devices *= 2
    return "No layout fits it in that much memory. Use a smaller model or context."


def _fitting_layout(config: Config, hardware: Hardware, devices: int) -> Estimate | None:
    return _first_that_fits(best_layouts(config, hardware, devices))


def _first_that_fits(ranked: list[Estimate]) -> Estimate | None:
    return next((estimate for estimate in ranked if estimate.fits), None)
