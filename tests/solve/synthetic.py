"""Problems shaped like real models, with times from a roofline."""

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit.solve import Cost, DeviceSpec, Problem, SiteCosts, Value

GIB = 1 << 30


class Builder:
    """Adds sites one at a time. Work is for the whole batch; ``weights`` and ``size`` are in bytes."""

    def __init__(self, slowdowns, microbatches=1, bytes_per_s=1e8, capacities=None):
        self.slowdowns, self.microbatches, self.link = slowdowns, microbatches, Link(2e-5, bytes_per_s)
        self.capacities = capacities or [16 * GIB] * len(slowdowns)
        self.sites, self.sizes, self.users = [], [], []

    def add(self, inputs, size, flops=0, moved=0, weights=0, ops=1, only=None):
        index, parts = len(self.sites), self.microbatches
        work_s = (flops / 100e9 + moved / 20e9) / parts
        forward_s = work_s + ops * 1e-6
        backward_s = work_s * (2 if flops else 1.5) + 3 * ops * 1e-6 + (1 - 1 / parts) * 3 * weights / 20e9
        lasting = Memory(weights, weights, 2 * weights, weights)
        host_s = 5 * work_s + ops * 1e-4
        memory, recomputing = lasting + Memory(activations=size), lasting + Memory(activations=size // parts)
        costs = tuple(
            Cost(slow * forward_s, slow * backward_s, 0.0, host_s, memory, recomputing)
            if only is None or device in only
            else None
            for device, slow in enumerate(self.slowdowns)
        )
        self.sites.append(SiteCosts(f"site{index}", costs))
        self.sizes.append(size)
        self.users.append([])
        for source in inputs:
            self.users[source].append(index)
        return index

    def linear(self, source, rows, before, after, **options):
        inputs = [] if source is None else [source]
        work = {"flops": 2 * rows * before * after, "weights": 4 * before * after}
        return self.add(inputs, 4 * rows * after, **work, **options)

    def problem(self, **fields):
        count = len(self.slowdowns)
        return Problem(
            tuple(self.sites),
            tuple(
                Value(site, tuple(users), size, returned=not users)
                for site, (size, users) in enumerate(zip(self.sizes, self.users, strict=True))
            ),
            tuple(DeviceSpec(f"gpu:{index}", int(size)) for index, size in enumerate(self.capacities)),
            tuple(tuple(SHARED_MEMORY if a == b else self.link for b in range(count)) for a in range(count)),
            self.microbatches,
            **{"task_s": 5e-5, "transfer_s": 5e-5, **fields},
        )


def mlp(widths, rows, slowdowns, microbatches=1, **cluster):
    net, last = Builder(slowdowns, microbatches, **cluster), None
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        last = net.linear(last, rows, before, after)
        last = net.add([last], 4 * rows * after, moved=8 * rows * after)
    return net.problem()


def transformer(slowdowns, microbatches=1, layers=12, tied_head=False, width=128, rows=2048, **cluster):
    net, size = Builder(slowdowns, microbatches, **cluster), 4 * rows * width
    hidden = embedding = net.add([], size, moved=6 * size, weights=4000 * width, ops=4)
    for _ in range(layers):
        query, key = (net.linear(hidden, rows, width, width) for _ in range(2))
        work = {"flops": 2 * rows * width * (width + 128), "moved": 6 * size, "weights": 4 * width * width}
        last = net.linear(net.add([hidden, query, key], size, **work, ops=6), rows, width, width)
        middle = net.add([net.add([last, hidden], size, moved=3 * size)], size, moved=2 * size, weights=8 * width)
        last = net.add([net.linear(middle, rows, width, 4 * width)], 4 * size, moved=8 * size)
        last = net.add([net.linear(last, rows, 4 * width, width), middle], size, moved=3 * size)
        hidden = net.add([last], size, moved=2 * size, weights=8 * width)
    if not tied_head:
        net.linear(hidden, rows // 64, width, width)
        return net.problem(home=0)
    head = net.add([hidden], 4000 * rows, flops=2000 * rows * width)
    net.add([head], 4, moved=8000 * rows)
    return net.problem(home=0, ties=((embedding, head),))
