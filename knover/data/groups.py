"""Numbers that are joined into groups, two at a time."""


class Groups:
    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def join(self, first: int, second: int) -> None:
        self._parents[self.root(first)] = self.root(second)

    def root(self, index: int) -> int:
        """The same for every member of a group."""
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def members(self) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for index in range(len(self._parents)):
            groups.setdefault(self.root(index), []).append(index)
        return list(groups.values())
