"""Other people's models, with random weights, and how much of each runs on the device."""
