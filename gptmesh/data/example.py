"""Token ids as a serialized `tf.train.Example`.

The ids are the int64 list `text`. A record that holds a BOS token or part of a prompt has a second
list, `unscored`: the start and end of each run of tokens that is not trained on.

In memory such a token is *marked*: it is held as `~id`, which is negative. So one array carries
both the ids and the mask through every cut and join.
"""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

_MAX_ID = np.iinfo(np.int32).max
# TensorFlow's messages, whose own classes come only with all of it. A map is a list of entries.
_FIELDS = {
    "Int64List": [("value", "INT64")],
    "Feature": [("bytes_list", "BYTES"), ("float_list", "BYTES"), ("int64_list", "Int64List")],
    "Entry": [("key", "STRING"), ("feature", "Feature")],
    "Features": [("value", "Entry")],
    "Example": [("features", "Features")],
}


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
    try:
        example = _example_class().FromString(data)
    except message.DecodeError:
        raise MalformedExample from None
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:  # They may be ids that a wrong length has left over.
        raise MalformedExample
    features = {entry.key: _int64_list(entry.feature) for entry in example.features.value}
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


def _int64_list(feature: Any) -> NDArray[np.int64] | None:
    """None for a feature of another kind."""
    if [field.name for field, _ in feature.ListFields()] != ["int64_list"]:
        return None
    return np.array(feature.int64_list.value, np.int64)
