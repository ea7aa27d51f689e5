"""Judges a history against the final rows. It shares no code with the product."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.workloads.dependencies import Dependencies
from tests.support.workloads.history import OPENING_BALANCE, Told, element_of, parse_element


class Violation(NamedTuple):
    kind: str
    detail: str


class Violated(AssertionError):
    def __init__(self, violations):
        lines = [f"{kind}: {detail}" for kind, detail in violations[:10]]
        super().__init__("\n".join([f"{len(violations)} violations", *lines]))
        self.violations = violations


@dataclass
class _Commit:
    plan: int
    # When someone first knew of it.
    ended: float = math.inf


def check(history, rows, *, serializable=True):
    """Returns the violations. `serializable=False` is for resources that are only atomic."""
    audit = _Audit(history, rows)
    audit.read_rows()
    audit.read_answers()
    audit.check_commits()
    audit.check_reads()
    if serializable and (cycle := audit.dependencies().find_cycle()):
        audit.report(*cycle)
    return list(audit.violations)


class _Audit:
    def __init__(self, history, rows):
        self.history = history
        self.rows = rows
        self.violations = {}
        # These three go by a transaction's label.
        self.commits = {}
        self.applied = defaultdict(list)
        self.aborted = {}
        self.reads = []

    def report(self, kind, detail):
        self.violations[Violation(kind, detail)] = None

    def name(self, label):
        return f"{label} (plan {self.commits[label].plan})" if label in self.commits else label

    def elements(self, key):
        return self.rows[key].elements if key in self.rows else []

    def note_commit(self, label, plan, ended=math.inf):
        commit = self.commits.setdefault(label, _Commit(plan))
        commit.ended = min(commit.ended, ended)
        if commit.plan != plan:
            self.report("wrong transaction", f"plan {plan} ran inside {self.name(label)}")

    def read_rows(self):
        owners = {step: plan for plan in self.history.plans.values() for step in plan.appends}
        for key, row in self.rows.items():
            balance = OPENING_BALANCE
            for element in row.elements:
                step, label = parse_element(element)
                if step not in owners or owners[step].appends[step][0] != key:
                    self.report("foreign element", f"nobody appended {element} to {key}")
                    continue
                if step in self.applied[label]:
                    self.report("applied twice", f"{key} has {element} twice")
                self.applied[label].append(step)
                self.note_commit(label, owners[step].number)
                balance += owners[step].appends[step][1]
                if balance < 0:
                    self.report("wrong balance", f"{element} overdrew {key}")
            if balance != row.balance:
                self.report("wrong balance", f"{key} has {row.balance}, its transfers {balance}")

    def read_answers(self):
        for answer in self.history.answers:
            if answer.told is Told.COMMITTED:
                self.note_commit(answer.label, answer.plan, answer.ended)
            elif answer.told is Told.ABORTED and answer.label:
                self.aborted[answer.label] = answer.note
            for sighting in answer.sightings:
                self.read_sighting(answer, sighting)

    def read_sighting(self, answer, sighting):
        plan, label = sighting.plan, sighting.label
        is_root = plan == answer.plan
        if bool(plan) != bool(label) or (is_root and answer.label not in ("", label)):
            self.report("wrong transaction", f"plan {plan} of {answer.label} ran in {label!r}")
        elif sighting.aborted:
            self.aborted[label] = "nested"
        elif plan and not is_root:
            # Its sightings reach the caller only if it committed.
            self.note_commit(label, plan, answer.ended)
        if sighting.key:
            self.reads.append(sighting)

    def check_commits(self):
        told = defaultdict(set)
        for answer in self.history.answers:
            told[answer.plan].add(answer.told)
        first = {}
        for label, commit in self.commits.items():
            plan, name = self.history.plans[commit.plan], self.name(label)
            applied = self.applied[label]
            if missing := [key for s, (key, _) in plan.appends.items() if s not in applied]:
                self.report("half commit" if applied else "lost commit", f"{name} lacks {missing}")
            if label in self.aborted or told[plan.number] == {Told.ABORTED}:
                self.report("aborted but committed", f"{name}: {self.aborted.get(label, '')}")
            if plan.doomed:
                self.report("doomed but committed", name)
            if plan.root == plan.number and first.setdefault(plan.number, label) != label:
                what = plan.operation_id or "a request"
                self.report("committed twice", f"{what}, as {first[plan.number]} and {name}")

    def check_reads(self):
        for read in self.reads:
            where = f"{self.name(read.label)} read {read.key} as {read.elements}"
            for step in self.history.plans[read.plan].must_see.get(read.step, ()):
                if element_of(step, read.label) not in read.elements:
                    self.report("own write unseen", f"{where}, without step {step}")
            others = [e for e in read.elements if _label(e) != read.label]
            seen = read.elements if read.label in self.commits else others
            final = self.elements(read.key)
            if any(_label(element) not in self.commits for element in others):
                self.report("G1a", f"{where}, which has an aborted write")
            elif seen != final[: len(seen)]:
                self.report("diverged read", f"{where}, but it ended as {final}")
            elif others and _label(others[-1]) in map(_label, final[len(seen) :]):
                self.report("G1b", f"{where}, which is an intermediate state")

    def dependencies(self):
        graph = Dependencies(self.name)
        for key, row in self.rows.items():
            for earlier, later in zip(row.elements, row.elements[1:], strict=False):
                graph.add(_label(earlier), _label(later), "ww", key)
        for read in self.reads:
            if read.label not in self.commits:
                continue
            if read.elements:
                graph.add(_label(read.elements[-1]), read.label, "wr", read.key)
            for unseen in self.elements(read.key)[len(read.elements) :][:1]:
                graph.add(read.label, _label(unseen), "rw", read.key)
        began, plans = self.history.began, self.history.plans
        graph.add_real_time(
            (label, began[plans[commit.plan].root], commit.ended)
            for label, commit in self.commits.items()
        )
        return graph


def _label(element):
    return element.partition("@")[2]
