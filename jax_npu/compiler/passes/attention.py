"""Recognises attention, and moves what scales its scores onto the queries, which are fewer."""

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node


def scale_queries(node: Node) -> Node | None:
    if node.op != "multiply" or (scores := node.inputs[0]).op != "matmul":
        return None
    (queries, keys), scale = scores.inputs, node.inputs[1]
    if scores.users > 1 or keys.op == "constant" or scale.shape[-1] != 1 or scores.shape != node.shape:
        return None
    if queries.rank != scores.rank or (scale.op != "constant" and queries.size >= scores.size):
        return None
    return nodes.matmul(nodes.multiply(queries, scale), keys)


def recognise(node: Node) -> Node | None:
    if node.op != "matmul" or (weights := node.inputs[0]).op != "softmax":
        return None
    if weights.users > 1 or weights.attrs["axes"] != (weights.rank - 1,):
        return None
    scores = weights.inputs[0]
    biases: tuple[Node, ...] = ()
    is_mask = scores.attrs.get("is_mask", False)
    if scores.op == "add" and scores.users <= 1:
        scores, biases = scores.inputs[0], scores.inputs[1:]
    if scores.op != "matmul" or scores.users > 1 or scores.shape != weights.shape:
        return None
    operands = [scores.inputs[0], nodes.swap_last_axes(scores.inputs[1]), node.inputs[1]]
    batches = [x.shape[:-2] for x in operands]
    shared = (*node.shape[:-3], 1)  # By the heads of a group.
    if batches not in ([node.shape[:-2]] * 3, [node.shape[:-2], shared, shared]):
        return None
    if node.rank > 4 or any(x.op == "constant" for x in operands):
        return None
    *operands, result = (_with_batch_and_heads(x) for x in (*operands, *biases, node))
    return nodes.reshape(Node("attention", tuple(operands), result.shape, {"is_mask": is_mask}), node.shape)


def _with_batch_and_heads(x: Node) -> Node:
    return nodes.reshape(x, (*[1] * (4 - x.rank), *x.shape))
