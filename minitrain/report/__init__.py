"""`minitrain report` and `minitrain tour`: recorded runs as one HTML page."""
