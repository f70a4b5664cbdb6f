"""Pure functions from a StableHLO module to a plan, and from a region to an OpenVINO model. No device, no state."""
