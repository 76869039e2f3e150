"""This process among the job's ranks. With one rank, everything here is a plain call, and Paddle is not imported."""

import io
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from typing import Any, TypeVar

from knover.config.degrees import Degrees
from knover.runtime import rank_environment as environment

T = TypeVar("T")
Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


class Ranks:
    """The collective operations that jobs use. All ranks must call each of them, and in the same order.

    In a rank's number the tensor-parallel index varies fastest, then the context index, the sharding index, the
    replica and the pipeline stage. So the ranks that communicate most are on one machine.
    """

    def __init__(self, degrees: Degrees) -> None:
        self.degrees = degrees
        self.index = environment.rank() if degrees.ranks > 1 else 0
        self.mp_index, self.cp_index = self.index_along("mp"), self.index_along("cp")
        self.data_index, self.ep_index = self.index_along("data"), self.index_along("ep")
        self.pp_index = self.index_along("pp")
        self.is_work_replicated = False
        """Whether, for the moment, the data-parallel ranks all have the same batches."""
        self._groups: dict[tuple[int, ...], Any] = {}
        self._axes_with_groups: set[str] = set()
        self._times_met: Counter[str] = Counter()
        if degrees.ranks > 1:
            _connect()
            self.barrier()
            _adjust_store_sockets()

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which writes the files."""
        return self.index == 0

    def index_along(self, axis: str) -> int:
        stride, size = _axis(self.degrees, axis)
        return self.index // stride % size

    def along(self, axis: str) -> list[int]:
        """The ranks that differ from this one along `axis` alone, itself included."""
        stride, size = _axis(self.degrees, axis)
        first = self.index - self.index_along(axis) * stride
        return list(range(first, first + size * stride, stride))

    def mesh(self, axis: str) -> Any:
        import paddle.distributed as dist

        return dist.ProcessMesh(self.along(axis), dim_names=[axis])

    def group(self, axis: str) -> Any:
        """The process group along `axis`, for paddle.distributed's collectives. The first call needs every rank."""
        members = tuple(self.along(axis))
        if axis not in self._axes_with_groups:
            self.make_groups([members])
            self._axes_with_groups.add(axis)
        return self._groups[members]

    def make_groups(self, wanted: Sequence[tuple[int, ...]]) -> list[Any]:
        """A process group for each tuple of ranks. Every rank must call this, with the tuples that it is in."""
        for members in sorted(set().union(*self.gather(wanted)) - self._groups.keys()):
            self._groups[members] = self._new_group(members)
        return [self._groups[members] for members in wanted]

    def _new_group(self, members: tuple[int, ...]) -> Any:
        import paddle
        import paddle.distributed as dist
        from paddle.distributed import collective

        if len(members) == self.degrees.ranks:
            return collective._get_default_group()
        if dist.get_backend().lower() != "gloo":
            return dist.new_group(list(members))
        # Every gloo group writes its ranks' addresses under the same keys of the store. In a store that has been
        # used, a rank may read another group's address and hang. So rank 0 serves an empty one while this connects.
        core = paddle.base.core
        host = os.environ.get("MASTER_ADDR") or os.environ["PADDLE_MASTER"].rpartition(":")[0]
        port = environment.free_port() if self.is_first else 0
        server = core.TCPStore(host, port, is_master=True, world_size=1) if self.is_first else None
        port = self.broadcast(port)
        if self.index in members:
            collective._set_default_store(core.TCPStore(host, port, is_master=False, world_size=1))
        group = dist.new_group(list(members))
        collective._set_default_store(core.create_or_get_global_tcp_store())
        self.barrier()
        del server
        return group

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.degrees.ranks == 1:
            return [value]
        import paddle.distributed as dist

        self.barrier()
        values: list[T] = []
        dist.all_gather_object(values, value)
        return values

    def gather_along(self, axis: str, value: T) -> list[T]:
        """The values of the ranks along `axis`. Every rank of the job must call it."""
        values = self.gather(value)
        return [values[rank] for rank in self.along(axis)]

    def gather_data(self, value: T) -> list[T]:
        """One value for each data-parallel rank. The ranks that split one model have the same batch, and count once."""
        stride, size = _axis(self.degrees, "data")
        return self.gather(value)[: size * stride : stride]

    def merge(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """All the ranks' entries. Where several have a name, every rank gets the value of the lowest."""
        merged: dict[str, T] = {}
        for entries in self.gather(by_name):
            merged |= {name: value for name, value in entries.items() if name not in merged}
        return merged

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return self.gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    def scatter(self, items: Sequence[T]) -> tuple[list[T], int]:
        """This rank's items, and how many at their end are padding.

        A rank that is one item short repeats an item, so that all make the same collective calls. Its result must not
        be counted.
        """
        own = list(items[self.data_index :: self.degrees.data])
        num_padding = math.ceil(len(items) / self.degrees.data) - len(own)
        return [*own, *items[:num_padding]], num_padding

    def map(self, items: Sequence[T], work: Callable[[T], Result]) -> list[Result]:
        """Every item's result, on every rank. Ranks that need each other's weights all do all the work."""
        if self.degrees.shards_weights or self.degrees.ep > 1:
            self.is_work_replicated = True
            try:
                return list(map(work, items))
            finally:
                self.is_work_replicated = False
        num_ranks = self.degrees.data
        by_rank = self.gather_data(list(map(work, items[self.data_index :: num_ranks])))
        return [by_rank[index % num_ranks][index // num_ranks] for index in range(len(items))]

    def barrier(self) -> None:
        """Wait for every rank, however long it loads, saves or waits for input. gloo's own gives up after 30 s."""
        if self.degrees.ranks > 1:
            self._wait_for_arrivals("knover/arrivals", self.degrees.ranks)

    def meet(self, other: int) -> None:
        """A barrier of two ranks. The other one must call it with this rank's number."""
        self._wait_for_arrivals(f"knover/arrivals/{min(self.index, other)}/{max(self.index, other)}", 2)

    def _wait_for_arrivals(self, key: str, num_ranks: int) -> None:
        import paddle

        store = paddle.base.core.create_or_get_global_tcp_store()
        self._times_met[key] += 1
        arrivals, pause = store.add(key, 1), _FIRST_PAUSE
        while arrivals < self._times_met[key] * num_ranks:
            time.sleep(pause)
            arrivals, pause = store.add(key, 0), min(1.2 * pause, _LONGEST_PAUSE)


def _axis(degrees: Degrees, name: str) -> tuple[int, int]:
    """The distance between the numbers of two neighbours along an axis, and how many ranks lie along it."""
    per_batch = degrees.mp * degrees.cp  # the ranks of one stage that work on one batch
    return {
        "mp": (1, degrees.mp),
        "cp": (degrees.mp, degrees.cp),
        "sharding": (per_batch, degrees.sharding),
        "dp": (per_batch * degrees.sharding, degrees.dp),
        "pp": (per_batch * degrees.data, degrees.pp),
        "data": (per_batch, degrees.data),  # dp and sharding together
        "data_and_cp": (degrees.mp, degrees.cp * degrees.data),  # the same weights, and other tokens
        "ep": (per_batch, degrees.ep),
        "expert_replicas": (per_batch * degrees.ep, degrees.data // degrees.ep),  # the same experts, and other batches
    }[name]


def _connect() -> None:
    import paddle.distributed as dist

    host = os.environ.get("PADDLE_MASTER", "").partition(":")[0]
    if host == environment.LOOPBACK or environment.local_size() == environment.world_size():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    with redirect_stderr(io.StringIO()):  # it lists the flags that Paddle itself has set
        dist.init_parallel_env()


def _adjust_store_sockets() -> None:
    """Close the listening socket of Paddle's store, and turn off Nagle's algorithm on its connections.

    Call it once every rank has connected. Paddle has no setting for either.
    """
    port = os.environ.get("MASTER_PORT") or os.environ.get("PADDLE_MASTER", "").rpartition(":")[2]
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as found:
            listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            found.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)  # fails for any other kind of socket
            if listens and str(found.getsockname()[1]) == port:  # it listens on every interface
                with socket.socket() as idle:
                    os.dup2(idle.fileno(), descriptor)  # Paddle still has a descriptor to close
            elif not listens and port in (str(found.getsockname()[1]), str(found.getpeername()[1])):
                found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each request waits 40 ms
