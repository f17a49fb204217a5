"""`minitrain compare`: whether two loss curves agree, and where they part."""
