"""Exams that differ by student: the questions, the papers and their keys, and marking."""
