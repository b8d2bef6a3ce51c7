"""What `run` and `python -m gpu_smoke` start."""

from gpu_smoke.runner import main

main()
