"""Runs jobs on three workers while hosts are killed, frozen and cut off, and PostgreSQL crashes.

It fails if a job is lost, a command runs twice, or a patch is wrong. The seed fixes the order of
the faults, their lengths and their points in the work. It cannot fix the machine's scheduling.
"""

import argparse
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from cluster import FINAL, HUB, Cluster, Host, Postgres, isolate, scratch_folder, wait_for

from minikit.jobs.queue import MAX_LOSSES
from scripted import Call, ScriptedModel

LEASE = 3
COMMANDS = 3  # that must succeed in each job
HARMS = {
    "killed": (Host.kill, Host.start),
    "frozen": (Host.freeze, Host.thaw),
    "cut off": (Host.cut_off, Host.reconnect),
    "crashed": (Postgres.crash, Postgres.start),
}
FAULTS = [
    *((who, harm) for who in ("worker", "service") for harm in ("killed", "frozen", "cut off")),
    ("PostgreSQL", "crashed"),
]


class Work:
    """The model's part, and the ledger: a file outside the copies, which each command signs first.

    A reply depends only on the request. So a worker that forgets a command is told to run that
    same command again, and the ledger shows it twice.
    """

    def __init__(self, folder):
        folder.mkdir()
        self.ledger = folder / "ledger"
        self.ledger.touch()

    def reply(self, seen):
        name = re.search(r"job-\d+", seen.words[0])[0]
        good = [step for step, result in enumerate(seen.results) if "step done" in result.text]
        if len(good) == COMMANDS:
            return "Succeeded: " + " ".join(map(str, good))
        entry = f"{name}:{len(seen.results)}"
        sign = f"echo {entry} $HOST_NAME >> {self.ledger}"
        edit = f"echo {entry} | tee -a notes.txt >> {name}.txt"
        return Call("Bash", command=f"{sign}; sleep 0.4; {edit} && echo step done")

    def started(self):
        """Each command that has started, as its entry and its worker."""
        return [line.split() for line in self.ledger.read_text().split("\n")[:-1]]


class Storm:
    """Submits the jobs a few at a time, with a fault in the midst of each few. Faults overlap."""

    def __init__(self, cluster, work, seed):
        self.cluster, self.work, self.random = cluster, work, random.Random(seed)
        self.threads = ThreadPoolExecutor(16)
        self.recovering = {}  # the latest fault of each victim
        self.dealt = Counter()

    def blow(self, names):
        """Gives the id of each job, once every victim is back."""
        rounds = max(1, len(names) // 20)
        plan = [fault for _ in range(rounds) for fault in self.random.sample(FAULTS, len(FAULTS))]
        submissions = {}
        for number, fault in enumerate(plan):
            before = len(self.work.started())
            few = names[len(names) * number // len(plan) : len(names) * (number + 1) // len(plan)]
            submissions |= {name: self.threads.submit(self.cluster.submit, name) for name in few}
            # No further than the work that has been submitted is sure to go.
            point = min(before + self.random.randint(1, 8), len(submissions) * COMMANDS)
            point = max(point, (len(submissions) - 8) * COMMANDS)  # keeps the queue short
            self.wait_for_command(point, submissions.values())
            time.sleep(self.random.uniform(0, 0.5))
            self.strike(*fault)
        for fault in self.recovering.values():
            fault.result()
        return {name: submission.result() for name, submission in submissions.items()}

    def wait_for_command(self, number, submissions):
        """Or until no job is left, since one that is given up runs fewer commands."""

        def has_come():
            if len(self.work.started()) >= number:
                return True
            if not all(submission.done() for submission in submissions):
                return False
            time.sleep(0.2)
            jobs = self.cluster.request("GET", "/api/jobs").json()["jobs"]
            return all(job["status"] in FINAL for job in jobs)

        wait_for(has_come, f"command {number}")

    def strike(self, who, harm):
        if who == "worker":  # the one that began a command last, so that it has something to lose
            victim = self.cluster.hosts[self.work.started()[-1][1]]
        else:
            victim = self.cluster.service if who == "service" else self.cluster.postgres
        if victim in self.recovering:
            self.recovering[victim].result()
        # A worker is away for long enough to lose its lease. The others may be back sooner.
        seconds = LEASE * self.random.uniform(1.2 if who == "worker" else 0.1, 2)
        self.dealt[f"{who} {harm}"] += 1
        self.recovering[victim] = self.threads.submit(self.suffer, victim, harm, seconds)

    def suffer(self, victim, harm, seconds):
        begin, end = HARMS[harm]
        begin(victim)
        time.sleep(0 if harm == "killed" else seconds)
        end(victim)


def check_job(cluster, name, job, entries):
    """The patch applies. It has every edit that the model saw succeed, and only ones that began."""
    given_up = job["outcome"]["reason"] == "max_attempts" and job["attempts"] >= MAX_LOSSES
    assert job["status"] == "done" or given_up, job
    patch = cluster.request("GET", f"/api/jobs/{job['id']}/patch").text
    if given_up:  # it was struck that often, perhaps before it changed anything
        cluster.git("apply", "--check", "--allow-empty", input=patch)
        return
    cluster.git("apply", input=patch)
    assert cluster.git("status", "--short") == f" M notes.txt\n?? {name}.txt\n", patch
    first, *edits = (cluster.project / "notes.txt").read_text().split()
    succeeded = {f"{name}:{step}" for step in job["outcome"]["text"].split()[1:]}
    assert first == "start" and len(succeeded) == COMMANDS, (job, patch)
    assert len(edits) == len(set(edits)) and succeeded <= set(edits) <= entries, (job, patch)
    cluster.git("apply", "--reverse", input=patch)


def check(cluster, work, ids):
    jobs = {name: cluster.finished(id) for name, id in ids.items()}
    listed = cluster.request("GET", "/api/jobs").json()["jobs"]
    assert sorted(job["id"] for job in listed) == sorted(ids.values()), "A retry made a second job."
    assert cluster.git("status", "--short") == "", "A job changed the user's folder."
    for name, job in jobs.items():
        own = {entry for entry, _ in work.started() if entry.startswith(f"{name}:")}
        check_job(cluster, name, job, own)
    runs = Counter(entry for entry, _ in work.started())
    assert (twice := [entry for entry in runs if runs[entry] > 1]) == [], f"Ran twice: {twice}"
    for host in cluster.hosts.values():
        assert host.process.poll() is None, f"{host.name} ended by itself."
    return jobs.values()


def main(count, seed):
    print(f"{count} jobs, seed {seed}", flush=True)
    began = time.monotonic()
    with ScriptedModel(host=HUB) as model, scratch_folder() as scratch:
        work = Work(scratch / "effects")
        model.fallback = work.reply
        cluster = Cluster(scratch, model, LEASE, "--add-dir", work.ledger.parent)
        for _ in range(3):
            cluster.add_worker(slots=2)
        storm = Storm(cluster, work, seed)
        jobs = check(cluster, work, storm.blow([f"job-{number}" for number in range(count)]))
        assert model.rejected == []
        attempts = Counter(job["attempts"] for job in jobs)
        print("Faults:", ", ".join(f"{fault} {n}" for fault, n in sorted(storm.dealt.items())))
        print("Jobs by attempts:", ", ".join(f"{n} took {k}" for k, n in sorted(attempts.items())))
        print("Jobs by status:", dict(Counter(job["status"] for job in jobs)))
        print(f"{len(work.started())} commands began, in {time.monotonic() - began:.0f} s.")
        print("No job was lost, no command ran twice, and every patch applied.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), metavar="N")
    flags = parser.parse_args()
    if not len(FAULTS) <= flags.jobs <= 1000:
        parser.error(f"give from {len(FAULTS)} to 1000 jobs")
    isolate()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Out of time."))
    signal.alarm(180 + 5 * flags.jobs)
    main(flags.jobs, flags.seed)
