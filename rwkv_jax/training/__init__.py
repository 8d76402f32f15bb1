"""Training: from scratch, in full, with adapters, or of the start state alone."""
