"""What each chip, and ATC for it, can do."""
