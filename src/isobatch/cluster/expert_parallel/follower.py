"""The program of a rank on this machine. Its arguments come on standard input, which then stays open."""

import os
import pickle
import sys
import threading

from isobatch.cluster.expert_parallel.rank import follow


def _end_with_leader() -> None:
    """Loading may take minutes, in which nothing else would notice."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    try:
        arguments = pickle.load(sys.stdin.buffer)
    except EOFError:
        sys.exit()
    threading.Thread(target=_end_with_leader, daemon=True).start()
    follow(arguments)
    os._exit(0)
