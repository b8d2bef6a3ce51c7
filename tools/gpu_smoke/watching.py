"""The smoke test's steps for what a user sees of a device."""

import json
import subprocess
import time

from gpu_smoke.place import Place, require


def figures(place: Place) -> str:
    from teletensor import remote

    link = place.invite()
    status = subprocess.check_output(["teletensor", "status", "--json", link], text=True)
    seen = json.loads(status)["devices"][0]
    require(seen["utilization"] is not None, "a worker in its sandbox can't measure the device")
    require(seen["used_bytes"] < seen["total_bytes"], "more memory is used than there is")
    place.connect()
    cores = remote.get_device_properties().multi_processor_count
    heat = f", at {remote.temperature()} degrees" if place.on_gpu else ""
    return f"{seen['model']} has {cores} multiprocessors, and is {remote.utilization()}% busy{heat}"


def profiler(place: Place) -> str:
    import torch

    matrix = torch.eye(8192 if place.on_gpu else 512, device=place.connect())
    (matrix @ matrix)[0, 0].item()
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        for _ in range(10):
            matrix = matrix @ matrix
        matrix[0, 0].item()
        seconds = time.perf_counter() - start
    times = [
        event.device_time_total / 1e6 for event in profile.events() if event.name == "aten::mm"
    ]
    require(len(times) == 10 and min(times) > 0, f"the products' times are {times}")
    share = sum(times) / seconds
    # A CPU device shares its cores with the client.
    require(0.7 * place.on_gpu < share <= 1, f"the products have {share:.0%} of the clock's time")
    return f"ten products have {share:.0%} of the clock's {seconds * 1e3:.1f} ms"
