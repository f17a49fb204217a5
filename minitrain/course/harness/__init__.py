"""Runs an assignment's tests and scores them. You need not read or change anything in this folder.

It is copied into every starter and bundle as the package `harness`, so its imports are relative. The process
that keeps the score never imports `minitrain`, which there is the code being graded.
"""
