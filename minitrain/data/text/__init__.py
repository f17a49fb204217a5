"""Finding, reading and tokenizing text."""
