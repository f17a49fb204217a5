"""Measuring a rank's memory and time, and the formulas that the measurements are set beside."""
