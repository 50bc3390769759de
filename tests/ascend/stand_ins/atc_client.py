"""Has atc_server.py run the stand-in atc with this process's arguments, folder, environment and output.

python -IS atc_client.py ADDRESS [FLAG ...]
"""

import marshal
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"\0"], [1, 2])
    server.sendall(marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ))))  # noqa: PTH109 - pathlib is slow to import
    status = server.recv(1)
sys.exit(status[0] if status else "the stand-in atc ended without a status")
