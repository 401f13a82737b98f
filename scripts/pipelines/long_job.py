"""A training job with faults that come with time. It prints its own share of waiting."""

import argparse
import os
import time

import torch
from torch.utils.data import DataLoader

import dlprof

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--batches", type=int, default=10**7)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--step", type=float, default=0.02)
parser.add_argument("--work", type=float, default=0.004, help="seconds a sample")
parser.add_argument("--spin", action="store_true", help="that work takes a core")
parser.add_argument("--stall", type=int, nargs="*", default=[], help="at these samples")
parser.add_argument("--stall-seconds", type=float, default=2)
parser.add_argument("--doubles-in", type=float, help="seconds, for the stage augment")
parser.add_argument("--slow-rank", type=int)
parser.add_argument("--until", help="it ends once this file exists")
args = parser.parse_args()
began = time.monotonic()


def work(seconds):
    if args.spin:
        for _ in range(round(seconds * 5e7)):
            pass
    else:
        time.sleep(seconds)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * args.batches

    def __getitem__(self, index):
        with dlprof.stage("read"):
            work(args.work / 2 * (5 if os.environ.get("RANK") == str(args.slow_rank) else 1))
            if index in args.stall:
                time.sleep(args.stall_seconds)  # the planted stall
        with dlprof.stage("augment"):
            growth = (time.monotonic() - began) / args.doubles_in if args.doubles_in else 0
            work(args.work / 2 * (1 + growth))
        return torch.zeros(4), index


loader = DataLoader(Samples(), 8, num_workers=args.workers)
waited, asked, told = 0.0, time.monotonic(), time.monotonic()
for number, _ in enumerate(loader):
    now = time.monotonic()
    waited += now - asked
    if number == 8 or (number > 8 and now > told + 1):
        print("at", now, "batches", number, "waited", waited, flush=True)
        told = now
    time.sleep(args.step)
    if now > began + args.seconds or (args.until and os.path.exists(args.until)):
        break
    asked = time.monotonic()
