"""`minitrain report` and `minitrain tour`: stored runs as one HTML page."""
