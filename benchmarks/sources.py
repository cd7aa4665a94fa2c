"""Time and memory to read one simulated extract from each kind of source: python -m benchmarks.sources"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from tests.data.source_writers import WRITERS, start_postgresql

# Each source is read in a new process. DataFrames are loaded before the clock starts.
_MEASURE = """
import json, pathlib, sys, time
import pandas as pd
from mehpan_ray.data.load import load_cohort
kind, data = sys.argv[1:]
if kind == "dataframes":
    data = {path.stem: pd.read_parquet(path) for path in pathlib.Path(data).glob("*.parquet")}
start = time.process_time()
cohort = load_cohort(data)
peak_kib = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(json.dumps([time.process_time() - start, int(peak_kib) / 2**20, cohort.fingerprint]))
"""


def measure_source(kind: str, data: object) -> None:
    output = subprocess.run([sys.executable, "-c", _MEASURE, kind, str(data)], stdout=subprocess.PIPE, check=True)
    seconds, peak_gib, fingerprint = json.loads(output.stdout)
    print(f"{kind:<12}{seconds:7.1f} CPU s{peak_gib:7.2f} GiB  cohort {fingerprint[:12]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=40_000)
    parser.add_argument("--sources", nargs="+", default=[*WRITERS, "postgresql"], choices=[*WRITERS, "postgresql"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_tables(simulate(options.patients), simulated := Path(root, "simulated"))
        frames = {path.stem: pd.read_parquet(path) for path in simulated.glob("*.parquet")}
        for frame in frames.values():
            for name, column in frame.items():
                if isinstance(column.dtype, pd.CategoricalDtype):
                    frame[name] = column.astype(str)
                elif column.dtype == object:
                    frame[name] = pd.to_datetime(column).dt.as_unit("us")  # pyreadstat writes seconds wrongly
        print(f"{sum(map(len, frames.values())):,} simulated rows")
        for kind in options.sources:
            (directory := Path(root, kind)).mkdir()
            if kind == "postgresql":
                with start_postgresql() as server:
                    measure_source(kind, server.write_tables(frames, "cdm"))
            else:
                measure_source(kind, WRITERS["parquet" if kind == "dataframes" else kind](frames, directory))


if __name__ == "__main__":
    main()
