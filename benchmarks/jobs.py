"""How soon a job starts, how soon it is taken over, and how many finish in a minute.

Usage: PYTHONPATH=tests:tests/jobs jobs.py. It needs what scripts/chaos needs.
"""

import os
import re
import statistics
import time
from collections import defaultdict

from cluster import HUB, Cluster, isolate, scratch_folder, wait_for

from scripted import Call, ScriptedModel

LEASE = 3
REPLY_SECONDS = 1


class Model:
    """A job is two replies, with a command between them. Each request's time is noted."""

    def __init__(self):
        self.times = defaultdict(list)

    def reply(self, seen):
        self.times[re.search(r"job-[\w-]+", seen.words[0])[0]].append(time.monotonic())
        time.sleep(REPLY_SECONDS)
        return "Done." if seen.results else Call("Bash", command="echo more >> notes.txt")

    def request(self, name, number):
        wait_for(lambda: len(self.times[name]) > number, f"a request of {name}")
        return self.times[name][number]


def finish(cluster, ids):
    for id in ids:
        job = cluster.finished(id)
        assert job["status"] == "done", job


def start_delay(cluster, model, name):
    began = time.monotonic()
    finish(cluster, [cluster.submit(name)])
    return model.request(name, 0) - began


def jobs_a_minute(cluster, workers):
    # The first batch gives a new worker the time to start, and its imports.
    finish(cluster, [cluster.submit(f"job-warm-{workers}-{n}") for n in range(2 * workers)])
    began, count = time.monotonic(), 5 * workers
    finish(cluster, [cluster.submit(f"job-many-{workers}-{n}") for n in range(count)])
    return 60 * count / (time.monotonic() - began)


def takeover(cluster, model, name):
    """From the kill of a worker in mid-request to the next worker's request."""
    id = cluster.submit(name)
    model.request(name, 0)
    [owner] = [host for host in cluster.hosts.values() if talks_to_model(cluster, host)]
    owner.kill()
    killed = time.monotonic()
    finish(cluster, [id])
    return model.request(name, 1) - killed


def talks_to_model(cluster, host):
    """Whether its namespace has an open connection to the model's port."""
    if host.process.poll() is not None:
        return False
    port = int(cluster.environ["MINI_AGENT_BASE_URL"].rpartition(":")[2])
    with open(f"/proc/{host.process.pid}/net/tcp") as table:
        return f":{port:04X} 01 " in table.read()


def row(what, figure):
    print(f"| {what} | {figure} | {os.getloadavg()[0]:.1f} |", flush=True)


def spread(seconds):
    return (
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}"
    )


def main():
    model = Model()
    with ScriptedModel(host=HUB) as server, scratch_folder() as scratch:
        server.fallback = model.reply
        cluster = Cluster(scratch, server, LEASE)
        print("| Measure | Result | Load average |\n|---|---|---|")
        for workers in (1, 2, 4):
            while len(cluster.hosts) <= workers:
                cluster.add_worker()
            row(f"Jobs a minute, workers: {workers}", f"{jobs_a_minute(cluster, workers):.0f}")
        delays = [start_delay(cluster, model, f"job-start-{n}") for n in range(7)]
        row("Submission to first request", spread(delays))
        delays = [takeover(cluster, model, f"job-killed-{n}") for n in range(3)]
        row(f"Takeover, with a lease of {LEASE} s", spread(delays))


if __name__ == "__main__":
    isolate()
    main()
