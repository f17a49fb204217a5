"""Record a fingerprint of everything that a training step computes and sends. docs/check.md shows what for."""
