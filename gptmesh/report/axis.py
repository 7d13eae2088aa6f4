"""Where a value lies on a plot, and how it is written."""

import dataclasses
import math
from collections.abc import Collection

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
    def spanning(cls, values: Collection[float], allow_log: bool = False) -> "Axis":
        """Logarithmic, if allowed, where one spike would flatten all the rest."""
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-3):  # Closer than `short` can tell apart.
            margin = abs(high) / 20
            return cls(low - margin, high + margin) if margin else cls(0, 1)
        return cls(low, high, allow_log and 0 < 20 * low < high)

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
