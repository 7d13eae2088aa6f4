"""Token ids as a serialized `tf.train.Example`.

The ids are the int64 list `text`. A record that holds a BOS token or part of a prompt has a second
list, `unscored`: the start and end of each run of tokens that is not trained on.

In memory such a token is *marked*: it is held as `~id`, which is negative. So one array carries
both the ids and the mask through every cut and join.
"""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_MAX_ID = np.iinfo(np.int32).max
_VARINT, _LENGTH_PREFIXED = 0, 2
_INT64_LIST = 3  # The last of a feature's fields.


class MalformedExample(ValueError):
    """The message completes the sentence "The record …"."""

    def __init__(self, message: str = "is not a tf.train.Example") -> None:
        super().__init__(message)


def unmark(tokens: Tokens) -> Tokens:
    return np.maximum(tokens, ~tokens)


def unscored_edges(tokens: Tokens) -> NDArray[np.int64]:
    """The start and the end of each run of marked tokens."""
    marked = np.zeros(len(tokens) + 2, np.bool_)
    marked[1:-1] = tokens < 0
    return (marked[1:] != marked[:-1]).nonzero()[0]


def encode_example(tokens: Tokens) -> bytes:
    features = _feature(b"text", unmark(tokens))
    if len(edges := unscored_edges(tokens)):
        features += _feature(b"unscored", edges)
    return _field(1, features)


def decode_example(data: bytes) -> Tokens:
    entries = (entry for (_, features) in _fields(data, 1) for _, entry in _fields(features, 1))
    features = dict(map(_named_feature, entries))
    if (ids := features.get("text")) is None:
        raise MalformedExample('has no int64 list named "text"')
    if len(ids) and not 0 <= ids.min() <= ids.max() <= _MAX_ID:
        raise MalformedExample(f"holds the id {ids.min() if ids.min() < 0 else ids.max()}")
    tokens = ids.astype(np.int32)
    if "unscored" in features:
        if (edges := features["unscored"]) is None:
            raise MalformedExample('has an "unscored" that is no int64 list')
        if len(edges) % 2 or (np.diff(edges, prepend=0, append=len(tokens)) < 0).any():
            raise MalformedExample('has "unscored" runs that do not fit its text')
        for start, end in edges.reshape(-1, 2):
            tokens[start:end] = ~tokens[start:end]
    return tokens


def _feature(name: bytes, values: NDArray[np.integer]) -> bytes:
    int64_list = _field(_INT64_LIST, _field(1, _encode_varints(values)))
    return _field(1, _field(1, name) + _field(2, int64_list))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _LENGTH_PREFIXED) + _varint(len(content)) + content


@functools.lru_cache(1 << 18)
def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _fields(message: bytes, n_fields: int, numbers: bool = False) -> Iterator[tuple[int, bytes]]:
    """Each field's number and content. With `numbers`, a varint comes as a packed list of one.

    An unknown field is refused: skipping it could drop ids that a wrong length has left over.
    """
    position = 0
    while position < len(message):
        number, kind = divmod(message[position], 8)
        start = position + 1
        value, position = _read_varint(message, start)
        if kind == _LENGTH_PREFIXED:
            start, position = position, position + value
        elif not (numbers and kind == _VARINT):
            raise MalformedExample
        if not 1 <= number <= n_fields or position > len(message):
            raise MalformedExample
        if numbers and position > start and message[position - 1] >= 0x80:
            raise MalformedExample
        yield number, message[start:position]


def _named_feature(entry: bytes) -> tuple[str, NDArray[np.int64] | None]:
    fields = sorted(_fields(entry, 2))
    if [number for number, _ in fields] != [1, 2]:
        raise MalformedExample
    try:
        return fields[0][1].decode(), _int64_list(fields[1][1])
    except UnicodeDecodeError:
        raise MalformedExample from None


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise MalformedExample


def _int64_list(feature: bytes) -> NDArray[np.int64] | None:
    """None for a feature of another kind."""
    lists = list(_fields(feature, _INT64_LIST))
    kinds = {kind for kind, _ in lists}
    if len(kinds) > 1:
        raise MalformedExample
    if _INT64_LIST not in kinds:
        return None
    packed = (content for _, part in lists for _, content in _fields(part, 1, numbers=True))
    return _decode_varints(b"".join(packed))


def _encode_varints(values: NDArray[np.integer]) -> bytes:
    if len(values) < 256:  # NumPy takes longer to get going.
        return b"".join(map(_varint, values.tolist()))
    width = max(1, (int(values.max()).bit_length() + 6) // 7)
    rest = values >> 7 * np.arange(width, dtype=np.int32)[:, None]  # [byte, value]
    used = rest > 0
    used[0] = True
    encoded = rest.astype(np.uint8) & 0x7F
    encoded[:-1] |= used[1:].astype(np.uint8) << 7
    return encoded.T[used.T].tobytes()


def _decode_varints(packed: bytes) -> NDArray[np.int64]:
    data = np.frombuffer(packed, np.uint8)
    last_bytes = np.flatnonzero(data < 0x80)
    if len(last_bytes) == len(data):
        return data.astype(np.int64)
    lengths = np.diff(last_bytes, prepend=-1)
    if lengths.max() > 10:
        raise MalformedExample
    values = data[last_bytes].astype(np.int64)
    for back in range(1, lengths.max()):
        longer = values << 7 | data[last_bytes - back] & 0x7F
        values = np.where(lengths > back, longer, values)
    return values
