"""The collectives that change a tensor's layout."""
