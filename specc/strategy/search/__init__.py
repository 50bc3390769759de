"""`--auto`: an integer program over the ways to split each heavy node."""
