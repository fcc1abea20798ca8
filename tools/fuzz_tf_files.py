"""Seeded fuzzing of the readers of TensorFlow's and Keras's files, on Linux, under limits on memory and time.

    python tests/tf_files/saved_forms.py FOLDER
    python tools/fuzz_tf_files.py FOLDER SECONDS [FIRST_SEED]

Anything but an InputError is a finding, as is a crash or a hang. Each is printed with the seed that repeats it.
"""

import logging
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.tf_files.mutating import damaged_copy
from torchcorn.errors import InputError
from torchcorn.tf_files.any_form import open_model

MAX_BYTES, MAX_SECONDS, CASES_A_PROCESS = 2**31, 20, 50


def try_seeds(seeds: range, models: list[Path], scratch: Path) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for seed in seeds:
        random = Random(seed)
        path = damaged_copy(random.choice(models), scratch, random)
        (scratch / "case").write_text(f"seed {seed}, {path.name}")
        signal.alarm(MAX_SECONDS)
        try:
            open_model(path)
        except InputError:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{Path(place.filename).name}:{place.lineno} {error!r:.100} (seed {seed}, {path.name})", flush=True)


def main(folder: str, seconds: str, first_seed: str = "0") -> None:
    logging.disable(logging.WARNING)
    models = sorted(path for path in Path(folder).iterdir() if path.suffix != ".npz")
    seed, end = int(first_seed), time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < end:
            if not (child := os.fork()):
                try_seeds(range(seed, seed + CASES_A_PROCESS), models, Path(scratch))
                os._exit(0)
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                print(f"Ended with {status} ({Path(scratch, 'case').read_text()})", flush=True)
            seed += CASES_A_PROCESS
    print(f"Tried seeds {first_seed} to {seed - 1}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
