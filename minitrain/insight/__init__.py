"""What one does with a run: report on it, compare it, export it, sample from it, or plan it before it is made."""
