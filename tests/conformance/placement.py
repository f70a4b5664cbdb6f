"""Counts the dots and convolutions that really run in a region, since agreement on the host alone proves nothing."""

import weakref
from collections import Counter

from jax_npu.compiler.ir.types import FLOATS
from jax_npu.runtime.building import builder
from jax_npu.runtime.execution import loader

IN_A_REGION = "in a region"


def _counts(op):
    """Whether it is in f32, f16 or bf16, at default precision."""
    if not op.is_dot or any(x.dtype not in FLOATS for x in (op, *op.inputs)):
        return False
    return "HIGH" not in str(op.attribute("precision_config")) and op.attribute("algorithm") is None


class Placement:
    """Each op counts once, when the first call of its program is planned."""

    def __init__(self, monkeypatch):
        self.plans, self.seen = [], weakref.WeakSet()
        pack, regions_of, latest = builder.pack, loader.regions_of, []

        def load_and_note(pending, *rest, **named):
            regions = regions_of(pending, *rest, **named)
            if latest and pending.offload not in self.seen:
                self.seen.add(pending.offload)
                self.plans.append((latest[-1], dict(zip(latest[-1].regions, regions, strict=True))))
            latest.clear()
            return regions

        monkeypatch.setattr(
            builder, "pack", lambda request, plan, *rest: latest.append(plan) or pack(request, plan, *rest)
        )
        monkeypatch.setattr(loader, "regions_of", load_and_note)

    def take(self):
        """How many ops ran where, or why not in a region, since the last time."""
        places = Counter()
        for plan, regions in self.plans:
            answered = {op: runnable.accepted_calls for region, runnable in regions.items() for op in region.ops}
            for op in filter(_counts, plan.program.main.all_ops()):
                if op in answered:
                    places[
                        IN_A_REGION if answered[op] else "its region fell back to the host, or was never called"
                    ] += 1
                elif op in plan.fixed:
                    places["it depends on constants alone"] += 1
                else:
                    places[plan.reasons.get(op, "its result is not used")] += 1
        self.plans.clear()
        return places
