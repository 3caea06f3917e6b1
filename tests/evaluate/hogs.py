"""Functions for capped workers, which must import what they run."""

import os
import signal
import time


def misbehave(how):
    if how == "spin in compiled code":
        return 9**9**9 % 2
    if how == "eat memory":
        return len(bytes(3 << 30))
    if how == "get killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "wait":
        time.sleep(0.6)
    return how
