"""What a module in features/ may add to a run."""

import functools
import importlib
import pkgutil
from random import Random


class Feature:
    """One instance lives for one run. The hooks are in the order in which a run calls them."""

    # The part of all seeds that have it. In a group, it is a weight and one member is drawn.
    share = 1.0
    group = None
    # Names of features that a run with this one must not have.
    excludes = ()
    # A run of many seeds fails if one of these was never passed to `world.count`.
    counters = ()
    mutants = ()

    def __init__(self, run):
        self.run = run
        self.world = run.world
        self.cluster = run.cluster
        self.ledger = run.ledger

    def configure(self):
        """Changes settings, adds nodes and listens to events. Nothing has started yet."""

    def faults(self):
        """Each run uses a random subset of these."""
        return ()

    async def work(self):
        """Runs beside the faults, which stop when every feature's `work` has returned."""

    def heal(self):
        """Ends whatever this feature's faults left broken."""

    def unsettled(self):
        """Yields what has yet to resolve. The run fails if that lasts."""
        return ()

    async def audit(self):
        """Looks at the settled cluster, and may run transactions on it."""

    def finish(self):
        """The last checks, after every process was asked to stop."""


@functools.cache
def all_features():
    """By class name."""
    package = importlib.import_module("tests.simulation.features")
    found = {}
    for name in sorted(module.name for module in pkgutil.iter_modules(package.__path__)):
        module = importlib.import_module(f"{package.__name__}.{name}")
        for kind in vars(module).values():
            is_feature = isinstance(kind, type) and issubclass(kind, Feature)
            if is_feature and kind.__module__ == module.__name__ and kind.__name__[0] != "_":
                found[kind.__name__] = kind
    return found


def draw_features(seed, forced=()):
    """Each draw has its own generator, so a new feature leaves the other draws as they were."""
    features = all_features()
    drawn = list(forced)
    groups = {}
    for name, kind in features.items():
        if kind.group is not None:
            groups.setdefault(kind.group, {})[name] = kind.share
        elif Random(f"{seed} {name}").random() < kind.share:
            drawn.append(name)
    for group, shares in groups.items():
        if not any(name in shares for name in forced):
            drawn.append(_draw_member(seed, group, shares))
    chosen = []
    # Of two that exclude each other, a forced one stays, and else the one that does the excluding.
    for name in sorted(drawn, key=lambda name: (name not in forced, not features[name].excludes)):
        if _fits(name, chosen):
            chosen.append(name)
    # Another member stands in for one that was excluded, or a run could lack a workload.
    for group, shares in groups.items():
        if not any(name in shares for name in chosen):
            fitting = {name: share for name, share in shares.items() if _fits(name, chosen)}
            chosen.append(_draw_member(seed, f"{group} again", fitting))
    return [kind for name, kind in features.items() if name in chosen]


def _draw_member(seed, group, shares):
    return Random(f"{seed} {group}").choices(list(shares), list(shares.values()))[0]


def _fits(name, chosen):
    kinds = all_features()
    return not any(name in kinds[each].excludes or each in kinds[name].excludes for each in chosen)
