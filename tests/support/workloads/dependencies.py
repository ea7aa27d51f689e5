"""The graph of what must come before what. It has no cycle if it is strictly serializable."""

import bisect
import graphlib
import itertools
import math

# Each anomaly is a cycle of these kinds of edge, as Adya names them.
_LEVELS = (
    ("G0", ("ww",)),
    ("G1c", ("ww", "wr")),
    ("G2", ("ww", "wr", "rw")),
    ("real time", ("ww", "wr", "rw", "rt")),
)


class Dependencies:
    def __init__(self, name):
        self._name = name
        self._edges = {kind: {} for kind in _LEVELS[-1][1]}

    def add(self, earlier, later, kind, key=""):
        if earlier != later:
            self._edges[kind].setdefault((earlier, later), key)

    def add_real_time(self, spans):
        """Takes (label, began, ended). A chain of moments stands in for the edges of all pairs."""
        spans = list(spans)
        moments = sorted({ended for _, _, ended in spans if ended != math.inf})
        for earlier, later in itertools.pairwise(moments):
            self.add(earlier, later, "rt")
        for label, began, ended in spans:
            if ended != math.inf:
                self.add(label, ended, "rt")
            if passed := bisect.bisect_left(moments, began):
                self.add(moments[passed - 1], label, "rt")

    def find_cycle(self):
        """The name and the description of the most basic anomaly, or None."""
        if self._cycle(self._edges) is None:
            return None
        for anomaly, kinds in _LEVELS:
            if cycle := self._cycle(kinds):
                edges = [(e, next(k for k in kinds if e in self._edges[k])) for e in cycle]
                if anomaly == "G2" and [kind for _, kind in edges].count("rw") == 1:
                    anomaly = "G-single"
                return anomaly, " ".join(
                    f"{self._name(edge[0])} -{kind} {self._edges[kind][edge]}->"
                    for edge, kind in edges
                    if isinstance(edge[0], str)
                )
        raise AssertionError("The last level has every edge.")

    def _cycle(self, kinds):
        sorter = graphlib.TopologicalSorter()
        for kind in kinds:
            for earlier, later in self._edges[kind]:
                sorter.add(later, earlier)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            return list(itertools.pairwise(error.args[1]))
        return None
