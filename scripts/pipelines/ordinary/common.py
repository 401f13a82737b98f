"""What the scripts share: their flags, a stand-in for a GPU's step, and a clock of their own."""

import argparse
import time


def arguments(workers, batch_size):
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--workers", type=int, default=workers)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--clock", type=float, help="print samples/s over this long, and exit")
    return parser.parse_args()


class Clock:
    """It times steps in fours, after the first four, since up to four workers take turns."""

    def __init__(self, args, step_s=0.005):
        self.args, self.step_s, self.steps = args, step_s, 0

    def step(self):
        time.sleep(self.step_s)
        self.steps += 1
        now = time.perf_counter()
        if self.steps == 4:
            self.began = now
        elif self.args.clock and self.steps % 4 == 0 and now - self.began > self.args.clock:
            print("samples/s", (self.steps - 4) * self.args.batch_size / (now - self.began))
            raise SystemExit
