"""Endless seeded streams of inputs that are nearly right."""

import copy
import json
import random

PIECES = [
    *(bytes([byte]) for byte in b"\0\x1b\t\r\n \"'\\/*{}[],:;.-+0129exy_\x7f\x80\xff"),
    *(b"null", b"true", b"NaN", b"1e999", b"//", b"/*", b"\\ud800", b"\\u0000", b"0x1f"),
    *("\ufeff".encode(), "é".encode(), "٣".encode(), b"9" * 5000, b"[" * 50, b"\xff" * 10),
]
ATOMS = [
    *(None, True, False, 0, 1, -1, 2, 4, 257, 2**31, 2**64, 10**400, 0.5, -0.0, 1e308, 1e-320),
    *(float("inf"), float("nan"), "", " ", "4", "1e3", "nan", "true", "x:2", "local", "chunks"),
    *("*", "[", "a" * 300, "\0", "\ud800", "é\n", [], {}),
]


def damaged(whole, seed=0):
    """`whole` with one to three of: a bit flipped, a span replaced or repeated, its end cut."""
    rng = random.Random(seed)
    while True:
        data = bytearray(whole)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            start = rng.randrange(len(data) + 1)
            span = slice(start, start + rng.choice([0, 1, 1, 2, 8]))
            kind = rng.random()
            if kind < 0.25:
                data[span] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[span])
            elif kind < 0.65:
                data[span] = rng.choice(PIECES)
            elif kind < 0.95:
                data[span] = data[span] * rng.choice([0, 2])
            else:
                del data[start:]
        yield bytes(data)


def any_value(rng, depth=2):
    if depth == 0 or rng.random() < 0.7:
        return copy.deepcopy(rng.choice(ATOMS))
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    return items if rng.random() < 0.8 else {str(rng.choice(ATOMS)): item for item in items}


def edited(fields, other_keys=(), seed=0):
    """The JSON of `fields`, with a value somewhere in it replaced, removed or added."""
    rng = random.Random(seed)
    while True:
        holder = changed = copy.deepcopy(fields)
        place = rng.choice([*fields, *other_keys])
        inner = holder.get(place)
        while inner and isinstance(inner, dict | list) and rng.random() < 0.7:
            holder = inner
            place = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            inner = holder[place]
        holder[place] = any_value(rng)
        if rng.random() < 0.1:
            del holder[place]
        yield json.dumps(changed).encode()


def broken_json(fields, other_keys=()):
    """Faults of syntax and of content, in turn."""
    text = json.dumps(fields).encode()
    for pair in zip(damaged(text), edited(fields, other_keys), strict=False):
        yield from pair
