"""What a run shows and records: the display, the final table, TensorBoard and the measurements."""
