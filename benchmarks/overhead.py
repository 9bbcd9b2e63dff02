"""What the meter and the leak guard cost of a GPT-2 step on one CPU rank.

    python benchmarks/overhead.py

Steps with and without them differ by less than steps differ among themselves, so this adds up the
parts: the time inside their calls, and what recording adds to each allocation and release.
"""

import time

import torch

import safetune
from safetune.compat import torch as compat

STEPS, TRIES = 4, 50_000
job = safetune.prepare("quickstart", ["model.path=openai-community/gpt2"])
guard, spent, events = job.guard, [], []


def timed(function):
    def call(*arguments):
        began = time.process_time()
        function(*arguments)
        spent.append(time.process_time() - began)

    return call


def counted(disable=compat._disable_profiler):
    result = disable()
    events.append(len(result.experimental_event_tree()))
    return result


def allocating() -> float:
    began = time.process_time()
    for _ in range(TRIES):
        torch.UntypedStorage(64)
    return (time.process_time() - began) / (2 * TRIES)


job.meter.enter, compat._disable_profiler, began = (
    timed(job.meter.enter),
    counted,
    time.process_time(),
)
for step in range(STEPS):  # the third is an audit
    job.step([{"input_ids": list(range(100, 164))}] * 4)
    timed(guard.check)(step)
total, count, recorded = time.process_time() - began, sum(events), allocating()
job.meter.gauge.close()
job.meter.gauge.counting.value = False
cost = sum(spent) + count * (recorded - allocating())
print(
    f"{cost / total:.2%} of a {total / STEPS:.1f} s step of 256 tokens, "
    f"with {count // STEPS:,} events a step"
)
