"""TensorFlow's variables, each with the tensor that is fed to give it a value."""

from collections.abc import Sequence

from gptmesh.runtime import tf

# isort: split
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

Shape = Sequence[int | None]


def plain_variable(name: str, dtype: tf.DType, shape: Shape) -> tuple[tf.Variable, tf.Tensor]:
    value = tf.compat.v1.placeholder(dtype, shape)
    variable = tf.compat.v1.Variable(
        value, name=name, trainable=False, collections=[], use_resource=True, shape=shape
    )
    return variable, value


def lean_variable(name: str, dtype: tf.DType, shape: Shape) -> tuple[tf.Variable, tf.Tensor]:
    """The same from three nodes, in a third of the time. Most of a small graph is its variables."""
    graph = tf.compat.v1.get_default_graph()
    name = graph.unique_name(name)
    of_type = {"dtype": tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)}
    attributes = of_type | {
        "shape": tf.compat.v1.AttrValue(shape=tf.TensorShape(shape).as_proto()),
        "shared_name": tf.compat.v1.AttrValue(s=name.encode()),
    }
    # A name that ends in a slash is taken as it is.
    [handle] = graph.create_op("VarHandleOp", [], name=f"{name}/", attrs=attributes).outputs
    [value] = graph.create_op("ReadVariableOp", [handle], attrs=of_type).outputs
    # The value that is fed stands in for the one that would be read.
    load = graph.create_op("AssignVariableOp", [handle, value], attrs=of_type)
    variable = BaseResourceVariable(
        trainable=False,
        shape=tf.TensorShape(shape),
        dtype=dtype,
        handle=handle,
        handle_name=name,
        name=name,
        unique_id=name,
        graph_element=value,
        initializer_op=load,
    )
    return variable, value
