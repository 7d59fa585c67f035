"""Times the jobs that use a GPU, and prints their table. Neither MLX nor a network is needed.

`python bench/gpu.py [pattern]` runs the jobs whose names match `pattern`. With `--device cpu`, the
jobs run at a smaller size, only to check that they work.
"""

import argparse
import re
import time
import warnings

import torch


def measure_bandwidth(device, nbytes=1 << 28):
    """Return the copy bandwidth from pinned host memory to `device`, in bytes per second.

    The result is that of the fastest of five copies.
    """
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, durations = source.to(device, copy=True), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        durations.append(time.perf_counter() - start)
    return nbytes / min(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cuda", type=torch.device)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # Some baselines warn when they are imported.
    import jobs
    import leafwise as lw
    import report
    from jobs import device as device_jobs

    device = arguments.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    print(f"{name}, torch {torch.__version__}, compiled: {lw.COMPILED}")
    print(f"Host to device: {measure_bandwidth(device) / 1e9:.1f} GB/s\n\n{report.JOBS_HEADER}")
    results = []
    for job in device_jobs.create_jobs(device):
        if re.search(arguments.pattern, job.name):
            results.append(jobs.measure_job(job))
            print(report.format_job_row(results[-1]), flush=True)
    print(report.format_means_row(results))


if __name__ == "__main__":
    main()
