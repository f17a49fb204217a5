"""Checks that turn a silent mistake into an error. They wrap the Engine; nobody must read them to learn ZeRO."""
