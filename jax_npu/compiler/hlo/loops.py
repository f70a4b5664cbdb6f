"""Counts the trips of loops."""

from jax_npu.compiler.hlo.program import Op


def trip_count(loop: Op) -> int | None:
    """The number of trips if the op is a loop that counts between constants, as `scan` and `fori_loop` do.

    The test must be `counter < stop`. Such a counter cannot wrap, since it stops at a bound of its own type.
    """
    if loop.name != "while" or (test := loop.blocks[0].results[0]).direction != "LT":
        return None
    (condition, body), (counter, bound) = loop.blocks, test.inputs
    if counter not in condition.arguments or counter.dtype.kind not in "iu":
        return None
    start, stop = loop.inputs[counter.index].literal(), bound.literal()
    if start is None or stop is None or body.arguments[counter.index] not in counters_of(loop):
        return None
    return max(0, int(stop) - int(start))


def counters_of(loop: Op) -> set[Op]:
    """The arguments of the loop's body that start at a constant, and go up by one in each trip."""
    body = loop.blocks[1]
    steps = zip(loop.inputs, body.arguments, body.results, strict=True)
    sums = ((x, step) for start, x, step in steps if start.name == "constant" and step.name == "add" and not x.shape)
    return {x for x, step in sums if step.inputs[0] is x and step.inputs[1].literal() == 1}
