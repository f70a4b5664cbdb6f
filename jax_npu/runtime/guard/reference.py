"""Computes what a region should give, and how far from that the device may be."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from jax_npu.compiler.checks.reference_module import jumps_of, nudged_module, reference_module, yardstick_module
from jax_npu.compiler.checks.samples import sample_axes
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.write import part_module
from jax_npu.compiler.ir.types import F32
from jax_npu.jax_bridge.host import HostExecutable
from jax_npu.runtime.bundle import Original
from jax_npu.runtime.guard.comparison import as_samples, distances, norms, sizes, sizes_together

_NOISE_IN_F16 = 2.0**16  # Half precision has 13 bits fewer than f32, and rounds at more places.
_MOST_FROM_NEIGHBOURS = 10  # A gradient counts as at most this many times its own size.
_FEWEST_FOR_A_YARDSTICK = 16
_REDRAWS = 3
_TOLERANCES_IN_TRAINING = 5
_SHARE_BEYOND_A_TPU = 1 / 4
LARGE_COMPRESSION_ERROR = 0.25  # Int4 usually gives half of this error.
_WORST_CALIBRATED_ERROR = 1 / 3  # A larger error is rejected. Inputs far outside the calibrated range cause it.

Arrays = Sequence[np.ndarray]


class Reference:
    """A region's original ops, and the host's ops after them. Their arguments are the operands, then the weights."""

    def __init__(self, program: Program, original: Original, fixed: list[int], is_training: bool) -> None:
        self.program, self.fixed, self.is_training = program, fixed, is_training
        self.ops, self.results, self.ends = map(self._ops, (original.ops, original.results, original.ends))
        self.operands, self.weights = (self._ops(x.op for x in each) for each in (original.operands, original.weights))
        self.arguments = [*self.operands, *self.weights]
        # The positions of those among all that a call hands over. The others are made only for the device.
        self.positions = [at for at, x in enumerate([*original.operands, *original.weights]) if x.op is not None]
        self.is_f32 = all(op.dtype == F32 for op in self.ops)
        self.gradients = [at for at, number in enumerate(original.results) if number in original.backward]

    def _ops(self, numbers: Iterable[int | None]) -> list[Op]:
        return [self.program.ops[number] for number in numbers if number is not None]

    @cached_property
    def constants(self) -> set[Op]:
        return set(self._ops(self.fixed))

    @cached_property
    def jumps(self) -> set[Op]:
        return jumps_of(set(self.operands), self.ops, self.results)

    @cached_property
    def axes(self) -> list[int | None]:
        return sample_axes(self.operands, [*self.results, *self.ends])

    @cached_property
    def plain(self) -> HostExecutable:
        module = reference_module(self.program, self.arguments, self.results, self.constants)
        return HostExecutable(module, self.arguments, self.results)

    @cached_property
    def nudged(self) -> HostExecutable:
        module, arguments = nudged_module(self.program, self.arguments, self.results, self.constants, self.jumps)
        return HostExecutable(module, arguments, self.results)

    @cached_property
    def yardstick(self) -> HostExecutable:
        module = yardstick_module(self.program, self.arguments, self.results, self.constants)
        return HostExecutable(module, self.arguments, self.results)

    @cached_property
    def to_ends(self) -> HostExecutable:
        """Gives the ends, from the operands and then the results."""
        arguments = [*self.operands, *self.results]
        return HostExecutable(part_module(self.program, arguments, self.ends), arguments, self.ends)


class Answer:
    """The host's answer to one call of a region."""

    def __init__(self, reference: Reference, arguments: Arrays) -> None:
        """`arguments` has all that the call hands over, and then the weights."""
        self.reference, self.given = reference, arguments
        self.arguments = [arguments[at] for at in reference.positions]
        host = reference.plain  # Its compile must not be timed.
        start = time.perf_counter()
        self.results = host(self.arguments)
        self.seconds = time.perf_counter() - start

    @cached_property
    def expected(self) -> list[np.ndarray]:
        return self._samples(self.results, self._exact_ends)

    @cached_property
    def expected_sizes(self) -> list[np.ndarray]:
        return self.sizes(self.expected)

    def samples(self, outputs: Arrays) -> list[np.ndarray]:
        """Each result of a model, and then each end that the host makes of them, with a row for each sample."""
        results = [x.reshape(op.shape) for x, op in zip(outputs, self.reference.results, strict=False)]
        return self._samples(results, self._ends(results))

    def redrawn(self, results: Arrays) -> Iterator[list[np.ndarray]]:
        """The samples as they would be if the errors of these results had other signs.

        An end may depend on a few sums of errors, as a phase does, and those can be small in one call by luck.
        """
        random = np.random.default_rng(0)
        for _ in range(_REDRAWS):
            pairs = zip(results, self.results, strict=True)
            mirrored = [
                np.where(random.integers(2, size=x.shape, dtype=bool), x, exact + (exact - x)) for x, exact in pairs
            ]
            yield [
                np.where(np.isfinite(x), x, exact)
                for x, exact in zip(self.samples(mirrored), self.expected, strict=True)
            ]

    def sizes(self, samples: Arrays) -> list[np.ndarray]:
        """What the error of each of these samples is measured against."""
        count = len(self.results)
        found = [*sizes_together(samples[:count]), *sizes_together(samples[count:])]
        # An optimiser such as Adam makes a full step of a small gradient, so its neighbours must not hide its loss.
        for number in self.reference.gradients:
            if (own := sizes(samples[number])).any():
                found[number] = np.minimum(found[number], _MOST_FROM_NEIGHBOURS * own)
        return found

    def limits(self, tolerance: float, if_quantised: Arrays | None = None) -> Iterator[Arrays]:
        """Ever wider errors that each sample may have. Each costs a compile and runs on the host, so they are lazy."""
        if (allowed := if_quantised) is None:
            yield self.surely_allowed(tolerance)
            allowed = self.allowed(tolerance)
        yield allowed
        yield [*map(np.add, allowed, self.leeway(tolerance))]

    def leeway(self, tolerance: float) -> list[np.ndarray]:
        """For each sample, the error beyond the tolerance that is no fault of the device.

        Rounding tips a jump that is near its threshold, so a sample may move as far as all such jumps together move
        it. And a result that is zero but for rounding, such as the gradient of a bias that a norm cancels, is noise.
        """

        def run(nudge: float) -> list[np.ndarray]:
            return self.samples(self.reference.nudged([*self.arguments, np.array(nudge, np.float32)]))

        jittered = run(0)
        tipped = [run(tolerance / 2), run(-tolerance / 2)] if self.reference.jumps else [jittered] * 2
        leeway = []
        for exact, noisy, above, below in zip(self.expected, jittered, *tipped, strict=True):
            moved = np.nan_to_num(np.hypot(distances(above, noisy), distances(below, noisy)), posinf=0)
            noise = np.nan_to_num(distances(noisy, exact), posinf=0)
            if np.linalg.norm(noise) > np.linalg.norm(norms(exact)) / 8:
                moved += _NOISE_IN_F16 * sizes(exact)
            leeway.append(np.maximum(moved, np.sqrt(np.mean(moved**2))))
        return leeway

    def allowed(self, tolerance: float) -> list[np.ndarray]:
        """For each sample, the error that it may have: a TPU's plus a small share of the tolerance, up to a limit.

        The limit is higher in training, where the gradients of a converged model magnify any dot's rounding.
        """
        tpu = map(distances, self.samples(self.reference.yardstick(self.arguments)), self.expected)
        limit = tolerance * (_TOLERANCES_IN_TRAINING if self.reference.is_training else 1)
        allowed = []
        for errors, least, size in zip(tpu, self.surely_allowed(tolerance), self.expected_sizes, strict=True):
            typical = np.sqrt(np.mean(errors**2))
            allowed.append(np.minimum(least + np.maximum(errors, typical), limit * size))
        return allowed

    def surely_allowed(self, tolerance: float) -> list[np.ndarray]:
        """What `allowed` is at least.

        It is the whole tolerance for a result of a few values, which a TPU may get close by luck, and for a program in
        bf16 or f16, which a TPU rounds between its dots too.
        """
        is_strict = [self.reference.is_f32 and x.size >= _FEWEST_FOR_A_YARDSTICK for x in self.expected]
        shares = (_SHARE_BEYOND_A_TPU if each else 1 for each in is_strict)
        return [share * tolerance * size for share, size in zip(shares, self.expected_sizes, strict=True)]

    def as_quantised(self, meant: Arrays, is_calibrated: bool, tolerance: float) -> tuple[Arrays, Arrays]:
        """The samples that a quantised model should give, and the error that each may have. `meant` is it in f32."""
        if not is_calibrated:
            return meant, [tolerance * size for size in self.sizes(meant)]
        # Rounding tips int8 activations, so only the size of their error is comparable.
        asked = [1.5 * distances(*pair) for pair in zip(meant, self.expected, strict=True)]
        return self.expected, [
            np.minimum(tolerance * size + np.maximum(more, more.mean()), _WORST_CALIBRATED_ERROR * size)
            for size, more in zip(self.expected_sizes, asked, strict=True)
        ]

    def _samples(self, results: Arrays, ends: Arrays) -> list[np.ndarray]:
        # An end may rightly be infinite or NaN, as masked logits are. It is judged where the host's is finite.
        judged = (np.where(np.isfinite(exact), x, 0) for x, exact in zip(ends, self._exact_ends, strict=True))
        return list(map(as_samples, [*results, *judged], self.reference.axes))

    @cached_property
    def _exact_ends(self) -> list[np.ndarray]:
        return self._ends(self.results)

    def _ends(self, results: Arrays) -> list[np.ndarray]:
        if not self.reference.ends:
            return []
        typed = (x.astype(op.dtype, copy=False) for x, op in zip(results, self.reference.results, strict=True))
        return self.reference.to_ends([*self.arguments[: len(self.reference.operands)], *typed])
