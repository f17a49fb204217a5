"""What several commands share: flags and their parser, messages, places to write to, and running on ranks."""
