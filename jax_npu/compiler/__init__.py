"""Pure functions from a StableHLO module to a plan. No device, no global state; `plan.py` is the pipeline."""
