"""Every Python that the tests start runs this first.

Importing torch and transformers makes millions of objects. The garbage collector would spend a
quarter of that time in looking through them, and as much again as the program exits.
"""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
