"""Read the constants of a TensorFlow Lite model, and extract a subgraph."""

import copy

import numpy as np

from medspark.core.arrays import Array


class Graph:
    """The single graph of a model. Tensors are addressed by their names in the file."""

    def __init__(self, model: bytes) -> None:
        from ai_edge_litert import schema_py_generated as schema

        self._model = schema.ModelT.InitFromPackedBuf(model, 0)
        self._tensors = self._model.subgraphs[0].tensors
        self._tensor_indices = {tensor.name.decode(): index for index, tensor in enumerate(self._tensors)}
        self._types = {schema.TensorType.FLOAT32: "<f4", schema.TensorType.INT32: "<i4", schema.TensorType.INT8: "i1"}

    def get_quantisation(self, name: str) -> tuple[float, int]:
        """Return the scale and the zero point of a tensor with per-tensor quantisation."""
        parameters = self._tensors[self._tensor_indices[name]].quantization
        return parameters.scale.item(), parameters.zeroPoint.item()

    def read_constant(self, name: str) -> Array:
        """Return a constant tensor's values as float32. Integers are dequantised."""
        tensor = self._tensors[self._tensor_indices[name]]
        values = self._model.buffers[tensor.buffer].data.view(self._types[tensor.type]).reshape(tensor.shape)
        scale, zero_point = (1.0, 0) if values.dtype.kind == "f" else self.get_quantisation(name)
        return (values.astype(np.float32) - zero_point) * np.float32(scale)

    def extract_subgraph(self, input_name: str, output_name: str) -> bytes:
        """Return a serialised model of the operator chain from the tensor `input_name` to `output_name`."""
        import flatbuffers

        model = copy.deepcopy(self._model)
        graph = model.subgraphs[0]
        graph.inputs, graph.outputs = [self._tensor_indices[input_name]], [self._tensor_indices[output_name]]
        output_indices = [operator.outputs[0] for operator in graph.operators]
        graph.operators = graph.operators[
            output_indices.index(graph.inputs[0]) + 1 : output_indices.index(graph.outputs[0]) + 1
        ]
        builder = flatbuffers.Builder(0)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
