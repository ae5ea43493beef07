"""A stream capture: a graph of work whose only order is that of its streams and events."""


class Capture:
    def __init__(self, origin):
        self.origin, self._nodes = origin, []
        self.tails = {origin: frozenset()}
        """For each stream in the capture, the nodes that its next node depends on."""

    def add_node(self, stream, work):
        self._nodes.append((work, self.tails[stream]))
        self.tails[stream] = frozenset({len(self._nodes) - 1})

    def order_nodes(self, random):
        """The work that the origin stream waits for, with each node as late as a random search finds it."""
        ordered, visited = [], set()

        def visit_nodes(indices):
            for index in random.sample(sorted(indices), len(indices)):
                if index not in visited:
                    visited.add(index)
                    visit_nodes(self._nodes[index][1])
                    ordered.append(self._nodes[index][0])

        visit_nodes(self.tails[self.origin])
        assert len(ordered) == len(self._nodes), "a branch of the capture was not joined"
        return ordered
