"""Axes, and a line chart as inline SVG. Colours and strokes come from the page's style sheet."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from html import escape
from typing import NamedTuple

from gptmesh.report.history import Series, finite

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 12, 26
_MOST_DOTS = 60
_SUFFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def short(value: float) -> str:
    """Four significant digits, as in 1.894, 26.2k or 6e-4."""
    for unit, suffix in _SUFFIXES:
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{suffix}"
    if 0 < abs(value) < 0.01:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.4g}"


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def spanning(cls, values: Collection[float]) -> "Axis":
        """Logarithmic where one spike would flatten all the rest."""
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-3):  # Closer than `short` can tell apart.
            margin = abs(high) / 20
            return cls(low - margin, high + margin) if margin else cls(0, 1)
        return cls(low, high, 0 < 20 * low < high)

    def position(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        scale = math.log if self.logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self, most: int = 6) -> list[float]:
        """Round values within the axis."""
        if self.logarithmic:
            decades = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if len(decades) <= 3 else (1,)
            stride = math.ceil(len(decades) / most)
            values = [factor * 10.0**decade for decade in decades[::stride] for factor in factors]
            return [value for value in values if self.low <= value <= self.high]
        least_gap = (self.high - self.low) / most
        unit = 10.0 ** math.floor(math.log10(least_gap))
        gap = next((unit * factor for factor in (1, 2, 5) if unit * factor >= least_gap), unit * 10)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


class Curve(NamedTuple):
    label: str
    classes: str
    series: Series
    dotted: bool = False


def chart(
    title: str, curves: Sequence[Curve], last_step: int, from_zero: bool = False, wide: bool = False
) -> str:
    """A captioned figure; nothing if no curve has a point."""
    width, height = (1120, 360) if wide else (360, 200)
    curves = [curve._replace(series=_thin(curve.series, width // 2)) for curve in curves]
    if not (points := [point for curve in curves for point in curve.series]):
        return ""
    known = [value for _, value in finite(points)]
    steps = Axis(0, max(last_step, 1))
    values = Axis.spanning([*known, 0] if from_zero or not known else known)

    def x(step: float) -> float:
        return round(_LEFT + steps.position(step) * (width - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (1 - values.position(value)) * (height - _TOP - _BOTTOM), 1)

    def grid() -> Iterator[str]:
        for value in values.ticks():
            at = y(value)
            yield f'<line x1="{_LEFT}" x2="{width - _RIGHT}" y1="{at}" y2="{at}"/>'
            yield f'<text x="{_LEFT - 8}" y="{at}" dy="4" text-anchor="end">{short(value)}</text>'
        for step in steps.ticks(most=min(width // 70, int(steps.high))):
            yield f'<text x="{x(step)}" y="{height - 6}" text-anchor="middle">{short(step)}</text>'

    def drawn(curve: Curve) -> Iterator[str]:
        label, dotted = escape(curve.label), curve.dotted and len(curve.series) <= _MOST_DOTS
        yield f'<g class="{curve.classes}"><title>{label}</title>'
        for is_gap, group in itertools.groupby(curve.series, key=lambda point: point[1] is None):
            if is_gap:
                for step, _ in group:
                    yield f'<path class="gap" d="M{x(step)} {_TOP}m-4 -4l8 8m0 -8l-8 8"/>'
                continue
            stretch = finite(list(group))
            corners = " ".join(f"{x(step)},{y(value)}" for step, value in stretch)
            yield f'<polyline points="{corners}"/>'
            if dotted or len(stretch) == 1:  # A line through one point shows nothing.
                for step, value in stretch:
                    yield f'<circle cx="{x(step)}" cy="{y(value)}" r="3">'
                    yield f"<title>{label}: {short(value)} at step {step:,}</title></circle>"
        yield "</g>"

    notes = ["log scale"] * values.logarithmic + ["× not finite"] * (len(known) < len(points))
    return (
        f'<figure class="{"wide" if wide else "narrow"}">'
        f"<figcaption>{escape(title)} <small>{', '.join(notes)}</small></figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}, by step">'
        f"{''.join(itertools.chain(grid(), *map(drawn, curves)))}</svg></figure>"
    )


def _thin(series: Series, buckets: int) -> Series:
    """Keeps both ends and, of each stretch, its lowest, its highest and one non-finite point.

    Taking every nth point, or a mean, would hide the spikes that one looks for.
    """
    if len(series) <= 2 * buckets:
        return series
    kept = dict([series[0], series[-1]])
    for bucket in range(buckets):
        stretch = series[bucket * len(series) // buckets : (bucket + 1) * len(series) // buckets]
        by_value = sorted(finite(stretch), key=lambda point: point[1])
        kept.update(by_value[:1] + by_value[-1:])
        kept.update([point for point in stretch if point[1] is None][:1])
    return sorted(kept.items())
