"""What runs a plan: devices, executables and their bound weights, and the host's part in guarding a region."""
