"""Fewer points that draw the same picture."""

from gptmesh.report.history import Series, finite


def thin(series: Series, buckets: int) -> Series:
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
