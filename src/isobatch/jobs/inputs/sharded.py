"""What the sources that read files have in common."""

from isobatch.files.shard import Shard, share_read


class ShardedSource:
    shards: list[Shard]

    def share_read(self) -> float:
        return share_read(self.shards)

    def changed(self) -> bool:
        return any(shard.changed() for shard in self.shards)
