"""Token ids as a serialized `tf.train.Example`, converted a whole record at a time in NumPy.

The ids are the int64 list `text`. A record that holds part of a prompt has a second list,
`unscored`: the start and end of each run of tokens that is not trained on.

In memory such a token is *marked*: it is held as `~id`, which is negative. So one array carries
both the ids and the mask through every cut and join.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_MAX_ID = np.iinfo(np.int32).max
_VARINT, _LENGTH_PREFIXED = 0, 2


class MalformedExample(ValueError):
    """The message completes the sentence "The record …"."""


def unmark(tokens: Tokens) -> Tokens:
    return np.maximum(tokens, ~tokens)


def encode_example(tokens: Tokens) -> bytes:
    features = _feature(b"text", unmark(tokens))
    if (marked := tokens < 0).any():
        features += _feature(b"unscored", np.flatnonzero(np.diff(marked, prepend=0, append=0)))
    return _field(1, features)


def decode_example(data: bytes) -> Tokens:
    features = {
        b"".join(_values(entry, 1)): b"".join(_values(entry, 2))
        for features in _values(data, 1)
        for entry in _values(features, 1)
    }
    if not (lists := list(_values(features.get(b"text", b""), 3))):
        raise MalformedExample('has no int64 list named "text"')
    ids = _int64_list(lists)
    if len(ids) and not 0 <= ids.min() <= ids.max() <= _MAX_ID:
        raise MalformedExample(f"holds the id {ids.min() if ids.min() < 0 else ids.max()}")
    tokens = ids.astype(np.int32)
    if b"unscored" in features:
        edges = _int64_list(list(_values(features[b"unscored"], 3)))
        if len(edges) % 2 or (np.diff(edges, prepend=0, append=len(tokens)) < 0).any():
            raise MalformedExample('has "unscored" runs that do not fit its text')
        for start, end in edges.reshape(-1, 2):
            tokens[start:end] = ~tokens[start:end]
    return tokens


def _feature(name: bytes, values: NDArray[np.integer]) -> bytes:
    int64_list = _field(3, _field(1, _encode_varints(values)))
    return _field(1, _field(1, name) + _field(2, int64_list))


def _field(number: int, content: bytes) -> bytes:
    header, length = [number << 3 | _LENGTH_PREFIXED], len(content)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content


def _values(message: bytes, wanted: int) -> Iterator[bytes]:
    """The content of each field with that number. A lone varint comes as a packed list of one."""
    position = 0
    while position < len(message):
        tag, start = _read_varint(message, position)
        value, position = _read_varint(message, start)
        if tag & 7 == _LENGTH_PREFIXED:
            start, position = position, position + value
        if tag & 7 not in (_VARINT, _LENGTH_PREFIXED) or position > len(message):
            raise MalformedExample("is not a tf.train.Example")
        if tag >> 3 == wanted:
            yield message[start:position]


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise MalformedExample("is not a tf.train.Example")


def _int64_list(lists: list[bytes]) -> NDArray[np.int64]:
    return _decode_varints(b"".join(packed for part in lists for packed in _values(part, 1)))


def _encode_varints(values: NDArray[np.integer]) -> bytes:
    width = max(1, (int(values.max(initial=0)).bit_length() + 6) // 7)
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
    if data[-1] >= 0x80 or lengths.max() > 10:
        raise MalformedExample("is not a tf.train.Example")
    values = data[last_bytes].astype(np.int64)
    for back in range(1, lengths.max()):
        longer = values << 7 | data[last_bytes - back] & 0x7F
        values = np.where(lengths > back, longer, values)
    return values
