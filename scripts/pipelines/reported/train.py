"""`train.py MODULE CLASS broken|fixed [SECONDS]` trains on a pipeline, with a sleep as its step."""

import importlib
import json
import resource
import sys
import time


def main(module, name, twin, seconds=6):
    pipeline = getattr(importlib.import_module(module), name)(fixed=twin == "fixed")
    train_loader = pipeline.loader()
    began, first = time.perf_counter(), None
    for steps, _batch in enumerate(pipeline.batches(train_loader)):
        now = time.perf_counter()
        first = first or now
        if steps and now - first > float(seconds):
            break
        time.sleep(pipeline.step_s)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {"steps_per_s": steps / (now - first), "first_batch_s": first - began}
    print(json.dumps(figures | {"main_peak_mib": peak_kib // 1024}))


if __name__ == "__main__":
    main(*sys.argv[1:])
