"""Lets a test see which epochs a script trains, and hold it at the start of the third."""

import os
import time


def begin(epoch):
    if epoch == 3 and os.path.exists("hold"):
        with open("held", "w") as file:
            print(os.getpid(), file=file)
        time.sleep(600)
    with open("trained", "a") as file:
        print(epoch, file=file)
