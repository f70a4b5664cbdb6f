"""The device graph: its ops, how to build and rewrite it, a printer and a verifier. No JAX and no OpenVINO."""
