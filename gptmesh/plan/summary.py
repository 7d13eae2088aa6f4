"""A whole plan: the config's layout beside the best others, as JSON and as text."""

import dataclasses
import shlex
from collections.abc import Callable
from typing import Any

from gptmesh.config import Config
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.model.weights import count_parameters
from gptmesh.plan import search, units
from gptmesh.plan.estimate import Estimate, Planner
from gptmesh.plan.hardware import Hardware
from gptmesh.plan.layer_costs import flops_per_token

Plan = dict[str, Any]
_LAYOUTS_SHOWN = 4


def make_plan(
    config: Config,
    hardware: Hardware,
    devices: int | None,
    compile_step: Callable[[Config, Hardware], dict[str, Any]] | None = None,
) -> Plan:
    """`devices` may be None for logical devices of one process, whose number is then chosen."""
    ranked = search.best_layouts(config, hardware, devices)
    if config.mesh_shape is None or devices not in (None, config.n_devices):
        search.require_one(ranked, config, devices)
    laid_out = config if config.mesh_shape else search.with_default_mesh(config, hardware, devices)
    own = Planner(config, hardware).estimate(laid_out)
    tokens, per_token = config.train_batch_size * config.n_ctx, flops_per_token(config)
    return {
        "parameters": count_parameters(config),
        "trainable_parameters": count_parameters(config, trainable_only=True),
        "n_vocab": config.n_vocab,
        "tokens_per_step": tokens,
        "flops_per_token": per_token,
        "flops_per_step": per_token * tokens,
        "train_steps": None if config.train_epochs else config.train_steps,
        "precision": config.precision,
        "devices": devices,
        "hardware": dataclasses.asdict(hardware),
        "config": _layout(own, []),
        "best": [_layout(x, search.flags(config, x.config)) for x in ranked[:_LAYOUTS_SHOWN]],
        "advice": None if own.fits else search.how_to_fit(config, own),
    } | ({"compiled": compile_step(laid_out, hardware)} if compile_step else {})


def _layout(estimate: Estimate, arguments: list[str]) -> dict[str, Any]:
    config, hardware = estimate.config, estimate.hardware
    speed = config.train_batch_size * config.n_ctx / estimate.seconds
    peak = hardware.peak(config.precision) * (1 if hardware.shared_cores else config.n_devices)
    run_seconds = None if config.train_epochs else estimate.seconds * config.train_steps
    return {
        **{key: getattr(config, key) for key in search.PLANNED_KEYS},
        "devices": config.n_devices,
        "microbatches": count_microbatches(config),
        "flags": arguments,
        "weight_bytes": estimate.weights,
        "slot_bytes": estimate.slots,
        "gradient_bytes": estimate.gradients,
        "activation_bytes": estimate.activations,
        "peak_bytes": estimate.peak,
        "fits": estimate.fits,
        "bytes_sent": round(estimate.work.sent),
        "compute_seconds": estimate.compute_seconds,
        "traffic_seconds": estimate.traffic_seconds,
        "hidden_seconds": estimate.hidden_seconds,
        "bubble": estimate.bubble,
        "idle_seconds": estimate.idle_seconds,
        "step_seconds": estimate.seconds,
        "tokens_per_second": speed,
        "share_of_peak": speed * flops_per_token(config) / peak,  # Model FLOPs utilization (MFU).
        "run_seconds": run_seconds,
        "device_hours": run_seconds and run_seconds / 3600 * config.n_devices,
    }


_Columns = dict[str, tuple[str, Callable[[Any], str]]]
_MEMORY: _Columns = {
    "Devices": ("devices", str),
    "Weights": ("weight_bytes", units.size),
    "Slots": ("slot_bytes", units.size),
    "Gradients": ("gradient_bytes", units.size),
    "Activations": ("activation_bytes", units.size),
    "Peak": ("peak_bytes", units.size),
    "Fits": ("fits", lambda fits: "yes" if fits else "no"),
}
_TIME: _Columns = {
    "Sent": ("bytes_sent", units.size),
    "Compute": ("compute_seconds", units.duration),
    "Traffic": ("traffic_seconds", units.duration),
    "Hidden": ("hidden_seconds", units.duration),
    "Bubble": ("bubble", "{:.1%}".format),
    "Step": ("step_seconds", units.duration),
    "Tokens/s": ("tokens_per_second", units.rounded),
    "Of peak": ("share_of_peak", "{:.0%}".format),
    "Run": ("run_seconds", units.duration),
    "Device-hours": ("device_hours", units.rounded),
}


def as_text(plan: Plan) -> str:
    own, total, trained = plan["config"], plan["parameters"], plan["trainable_parameters"]
    layouts = {"config": own} | {str(n): one for n, one in enumerate(plan["best"], 1)}
    lines = [
        *_assumptions(Hardware(**plan["hardware"]), plan["devices"], plan["precision"]),
        "",
        f"Parameters: {total:,}" + (f" ({trained:,} trained)" if trained != total else ""),
        f"A step: {plan['tokens_per_step']:,} tokens, "
        f"{units.decimal(plan['flops_per_step'], 'FLOP')} of useful arithmetic",
        f"The run: {steps:,} steps, {steps * plan['tokens_per_step']:,} tokens"
        if (steps := plan["train_steps"])
        else 'The run: "train_epochs" leaves its length to the data. Add --set train_steps=N.',
        "",
        *_table(layouts, _MEMORY),
        "",
        *_table(layouts, _TIME),
        "",
        f'config  mesh_shape "{own["mesh_shape"]}", layout "{own["layout"] or ""}"',
        *(
            f"{name:<6}  {shlex.join(layout['flags']) or 'as in the config'}"
            for name, layout in list(layouts.items())[1:]
        ),
    ]
    if compiled := plan.get("compiled"):
        sizes = (units.size(compiled[key]) for key in ("bytes", "state_bytes", "temporary_bytes"))
        lines += [
            "",
            "Compiled, the config's step needs {} on each device: {} of state and {} of "
            "temporaries.".format(*sizes),
            f"It {'fits' if compiled['fits'] else 'does not fit'}. "
            f"Compiling took {units.duration(compiled['seconds'])}.",
        ]
    if plan["advice"]:
        lines += ["", f"The config's layout does not fit. {plan['advice']}"]
    return "\n".join(lines) + "\n"


def _assumptions(hardware: Hardware, devices: int | None, precision: str) -> list[str]:
    whose = "a process that the devices share" if hardware.shared_cores else "each device"
    sustained, peak = (rate(precision) for rate in (hardware.sustained, hardware.peak))
    matmuls = f"{units.decimal(sustained, 'FLOP/s')} in {precision}"
    if peak != sustained:
        matmuls += f", of a published peak of {units.decimal(peak, 'FLOP/s')}"
    what, links = hardware.name, f"{units.decimal(hardware.bandwidth, 'B/s')} from each device"
    if devices and not hardware.shared_cores:
        what = f"{devices:,} x {what}"
    if devices and (per_node := hardware.devices_per_node) and hardware.network_bandwidth:
        nodes, network = -(-devices // per_node), hardware.network_bandwidth * per_node
        what += f", in {nodes:,} node{'s' * (nodes > 1)} of {per_node}"
        links += f" inside a node, {units.decimal(network, 'B/s')} from each node to the others"
    runtime = f"with {units.size(hardware.runtime)} for the runtime"
    if hardware.is_gpu:
        runtime = f"which has {units.size(hardware.usable_memory)} for it"
    return [
        f"Assumed hardware: {what}" + ", on the xla engine" * (hardware.is_cpu and hardware.on_xla),
        f"  Matmuls: {matmuls}",
        f"  Memory: {units.size(hardware.memory)} at "
        f"{units.decimal(hardware.memory_bandwidth, 'B/s')}, for {whose}",
        f"  Links: {links}",
        f"Times are projections. Sizes are per device. The peak is of {whose}, {runtime}.",
    ]


def _table(layouts: dict[str, dict[str, Any]], shown: _Columns) -> list[str]:
    columns = [
        [title, *("-" if x[key] is None else show(x[key]) for x in layouts.values())]
        for title, (key, show) in shown.items()
        if any(x[key] is not None for x in layouts.values())
    ]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    names = [name.ljust(6) for name in ("", *layouts)]
    return ["  ".join(row) for row in zip(names, *padded, strict=True)]
