"""TFRecords of token ids. A record is a length and a `tf.train.Example`, each with a checksum.

The ids are the int64 list `text`. A record that holds a BOS token or part of a prompt has a second
list, `unscored`: the start and end of each run of tokens that is not trained on.

In memory such a token is *marked*: it is held as `~id`, which is negative. So one array carries
both the ids and the mask through every cut and join.
"""

import functools
import struct
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from numpy.typing import NDArray

from gptmesh.errors import InputError

Tokens = NDArray[np.int32]
Integers = NDArray[np.int64]

MAX_RECORD_BYTES = 1 << 26
_HEADER = struct.Struct("<8s4s")
_NO_EXAMPLE = "is not a tf.train.Example"
_MAX_ID = np.iinfo(np.int32).max
# TensorFlow's messages, whose own classes come only with all of it. A map is a list of entries.
_FIELDS = {
    "Int64List": [("value", "INT64")],
    "Feature": [("bytes_list", "BYTES"), ("float_list", "BYTES"), ("int64_list", "Int64List")],
    "Entry": [("key", "STRING"), ("feature", "Feature")],
    "Features": [("value", "Entry")],
    "Example": [("features", "Features")],
}


def unmark(tokens: Tokens) -> Tokens:
    return np.maximum(tokens, ~tokens)


def unscored_edges(tokens: Tokens) -> Integers:
    """The start and the end of each run of marked tokens."""
    marked = np.zeros(len(tokens) + 2, np.bool_)
    marked[1:-1] = tokens < 0
    return (marked[1:] != marked[:-1]).nonzero()[0]


@functools.cache
def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _FIELDS.items():
        described = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields, 1):
            nested = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            typed = {"type": f"TYPE_{kind}"} if kind.isupper() else nested
            label = "LABEL_REPEATED" if field == "value" else "LABEL_OPTIONAL"
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def encode_example(tokens: Tokens) -> bytes:
    example = _example_class()()
    for name, values in ("text", unmark(tokens)), ("unscored", unscored_edges(tokens)):
        if name == "text" or len(values):
            example.features.value.add(key=name).feature.int64_list.value.extend(values.tolist())
    return bytes(example.SerializeToString())


def decode_example(data: bytes) -> Tokens:
    """The message of a `ValueError` completes the sentence "The record …"."""
    try:
        example = _example_class().FromString(data)
    except message.DecodeError:
        raise ValueError(_NO_EXAMPLE) from None
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:  # They may be ids that a wrong length has left over.
        raise ValueError(_NO_EXAMPLE)
    features = {entry.key: entry.feature for entry in example.features.value}
    ids = _int64_list(features, "text")
    if len(ids) and not 0 <= ids.min() <= ids.max() <= _MAX_ID:
        raise ValueError(f"holds the id {ids.min() if ids.min() < 0 else ids.max()}")
    tokens = ids.astype(np.int32)
    if "unscored" in features:
        edges = _int64_list(features, "unscored")
        if len(edges) % 2 or (np.diff(edges, prepend=0, append=len(tokens)) < 0).any():
            raise ValueError('has "unscored" runs that do not fit its text')
        for start, end in edges.reshape(-1, 2):
            tokens[start:end] = ~tokens[start:end]
    return tokens


def _int64_list(features: dict[str, Any], key: str) -> Integers:
    if key not in features or [x.name for x, _ in features[key].ListFields()] != ["int64_list"]:
        raise ValueError(f'has no int64 list named "{key}"')
    return np.array(features[key].int64_list.value, np.int64)


def encode_record(tokens: Tokens) -> bytes:
    content = encode_example(tokens)
    if len(content) > MAX_RECORD_BYTES:
        raise InputError(
            f"a record of {len(tokens):,} tokens is past the limit of {MAX_RECORD_BYTES:,} bytes. "
            "Write shorter records."
        )
    return frame_record(content)


def frame_record(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def read_record(file: IO[bytes], path: str, number: int) -> tuple[Tokens, bytes]:
    """The tokens and stored bytes of the record at the file's position. `number` counts from 0."""

    def fault(what: str, fix: str = "Restore the file, or prepare the data again.") -> InputError:
        return InputError(f"{path}: record {number + 1:,} {what}. {fix}")

    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise fault("is cut off")
    packed_length, checksum = _HEADER.unpack(header)
    if checksum != _checksum(packed_length):
        raise fault("is corrupt" + ", or this is not an uncompressed TFRecord file" * (number == 0))
    (length,) = struct.unpack("<Q", packed_length)
    if length > MAX_RECORD_BYTES:
        raise fault(f"is past the limit of {MAX_RECORD_BYTES:,} bytes", "Write shorter records.")
    content, checksum = file.read(length), file.read(4)
    if len(checksum) < 4:
        raise fault("is cut off")
    if checksum != _checksum(content):
        raise fault("is corrupt")
    try:
        return decode_example(content), header + content + checksum
    except ValueError as error:
        raise fault(str(error), "Write token ids, as `gptmesh prepare` does.") from None


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
