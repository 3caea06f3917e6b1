"""Keep a process from outliving the one that holds its product's lock."""

import os
import threading
import time


def die_with_parent() -> None:
    """torchrun gives each rank a session of its own, which a kill of its parent does not reach."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
