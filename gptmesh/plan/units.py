"""Sizes and rates, as people read and write them."""

import re

_PREFIXES = "KMGTPE"


def parse_amount(text: str, binary: bool) -> float:
    """Such as "16G", "16GiB", "1.5 TB" or "1e9". A bare prefix is of 1,024 if `binary`."""
    match = re.fullmatch(rf"([\d.]+(?:e\+?\d\d?)?) ?(?:([{_PREFIXES}])(i?))?(B?)", text, re.I)
    if not match or not 1 <= float(match[1]) * (1000 if match[2] else 1) < 1e30:
        raise ValueError(text)
    number, prefix, two, unit = match.groups()
    base = 1024 if two or (binary and not unit) else 1000
    return float(number) * base ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0)


def size(n_bytes: float) -> str:
    return _scaled(n_bytes, 1024, ["B", *(f"{prefix}iB" for prefix in _PREFIXES)])


def decimal(amount: float, unit: str) -> str:
    return _scaled(amount, 1000, [unit, *(prefix + unit for prefix in "k" + _PREFIXES[1:])])


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 3 * length:
            return _scaled(seconds / length, 1000, [unit])
    return _scaled(seconds * 1000, 1000, ["ms", "s"])


def rounded(amount: float) -> str:
    """To three significant digits, which is more than a projection has."""
    return f"{float(f'{amount:.3g}'):,.15g}"


def _scaled(amount: float, base: int, units: list[str]) -> str:
    while amount >= 999.5 and len(units) > 1:
        amount, units = amount / base, units[1:]
    return f"{amount:.3g} {units[0]}" if amount < 999.5 else f"{amount:,.0f} {units[0]}"
