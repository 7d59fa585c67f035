"""Runs the benchmark: `python bench/run.py [pattern]`.

Without `pattern`, it times the main jobs and a fixed set of single calls, and writes the manual's
figures. With `pattern`, it times every matching job and call, and writes `bench/results.csv`.
"""

import gc
import importlib
import re
import sys
import warnings
from pathlib import Path

SUITES = (
    "large",
    "structure",
    "batching",
    "operations",
    "axes",
    "miscellaneous",
    "row_operations",
    "loading",
    "packed",
    "files",
    "collectives",
)
ROOT = Path(__file__).parent.parent


def main(pattern=""):
    warnings.simplefilter("ignore", FutureWarning)  # Some baselines warn when they are imported.
    import jobs
    import leafwise as lw
    import report

    if not lw.COMPILED:
        sys.exit("the benchmark needs the compiled build")
    # The jobs fork, so they must run before JAX is imported and starts its threads.
    candidate_jobs = jobs.list_jobs(include_variants=bool(pattern))
    job_results = []
    for job in candidate_jobs:
        if re.search(pattern, f"jobs | {job.name}"):
            job_results.append(jobs.measure_job(job))
            print(report.format_job_row(job_results[-1]), flush=True)
    results = measure_cells(pattern)
    if pattern:
        report.write_csv(job_results, results, ROOT / "bench" / "results.csv")
        print(f"\n{report.format_groups_table(results)}")
    else:
        print(report.write_figures(job_results, results, ROOT / "docs" / "figures.md"))
        report.write_chart(job_results, ROOT / "docs" / "figures.svg")


def measure_cells(pattern):
    import report
    from harness import measure_cell

    results = []
    for suite in SUITES:
        for cell in importlib.import_module(f"suites.{suite}").create_cells():
            label = f"{cell.group} | {cell.name}"
            if re.search(pattern, label) if pattern else cell.group in report.FIXED_GROUPS:
                gc.collect()
                # Garbage collection stays enabled, but skips the objects of the imported libraries.
                gc.freeze()
                for result in measure_cell(cell):
                    results.append(result)
                    print(report.format_cell_row(result), flush=True)
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
