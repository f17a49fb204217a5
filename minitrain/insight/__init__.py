"""Reading run folders, and predicting runs that have not been made."""
