"""The server. One process, the front, speaks HTTP. The ranks' processes are its engine, and a socket links the two."""
