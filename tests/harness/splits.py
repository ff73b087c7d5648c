"""Splitting puppets' barriers."""

from .puppet import results

NO_GROUP = -1


def split(ranks, colours, keys=None, **arguments):
    keys = keys or [0] * len(ranks)
    wishes = zip(ranks, colours, keys, strict=True)
    replies = results(r.send("split", colour=c, key=k, **arguments) for r, c, k in wishes)
    return [
        rank.ok("info", h=arguments.get("to", 1)) if reply.expect("OK").has_handle else None
        for rank, reply in zip(ranks, replies, strict=True)
    ]


def places(infos):
    return [info and (info.rank, info.ranks, info.group, info.groups) for info in infos]
