"""Every Python that the tests start runs this first.

Importing torch and transformers makes millions of objects. At its usual thresholds, the garbage
collector spends a quarter of that time in looking through them.
"""

import gc

gc.set_threshold(500_000)
