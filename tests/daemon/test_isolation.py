"""Users are apart: only the owner joins a barrier, and only owner and administrators see it."""

import pytest

from harness import wait_all
from harness.inspection import ALICE, BOB, barriers, needs_root, notes_folder
from harness.wire import Wire

ADMINS = 61050
ALICES = {"job": "default", "has_uid": True, "uid": ALICE, "reason": "enough"}

pytestmark = [needs_root, pytest.mark.daemon_config(f"admin_group: {ADMINS}")]


@pytest.fixture
def rank_of(daemon, spawn):
    def start(uid, rank):
        try:
            puppet = spawn(user=uid, group=uid, extra_groups=[])
        except PermissionError:
            pytest.skip("other users cannot reach the build")
        puppet.ok("open", rank=rank, ranks=2)
        return puppet

    return start


def test_the_same_name_is_another_barrier_for_another_user(daemon, rank_of):
    alice, bob, root = rank_of(ALICE, 0), rank_of(BOB, 1), rank_of(0, 1)
    token = alice.ok("arrive").token
    bob.ok("arrive")
    root.ok("arrive")
    alice.call("try_await", token=token).expect("PENDING")
    assert [barrier.uid for barrier in barriers(daemon)] == [ALICE, BOB, 0]
    rank_of(ALICE, 1).ok("wait")
    alice.ok("await", token=token)


def test_another_user_neither_sees_nor_aborts_nor_takes_back(daemon, rank_of):
    ranks = [rank_of(ALICE, 0), rank_of(ALICE, 1)]
    known = barriers(daemon)[0].incarnation
    with Wire(daemon.socket, BOB, groups=[ALICE]) as bob:
        assert bob.status() == bob.status("default") == []
        denied = bob.call(abort=ALICES).expect("DENIED")
        assert bob.call(abort={**ALICES, "job": "none"}) == denied  # It gives no names away.
        bob.call(abort={"job": "default"}).expect("INVALID", "no open barrier")
        bob.open(ranks=2, incarnation=known).expect("INVALID")
    wait_all(ranks)
    assert notes_folder(daemon).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "who",
    [{"uid": ALICE}, {"uid": 0}, {"uid": BOB, "gid": ADMINS}, {"uid": BOB, "groups": [5, ADMINS]}],
    ids=["owner", "root", "primary group", "further group"],
)
def test_owner_and_administrators_see_and_abort(daemon, rank_of, who):
    rank = rank_of(ALICE, 0)
    with Wire(daemon.socket, **who) as wire:
        assert [barrier.uid for barrier in wire.status()] == [ALICE]
        wire.call(abort=ALICES).expect("OK")
    rank.call("wait").expect("ABORTED", "enough")


def test_without_an_admin_group_no_group_counts(start_daemon):
    daemon = start_daemon()
    with Wire(daemon.socket, ALICE) as alice, Wire(daemon.socket, BOB, groups=[0]) as bob:
        alice.open().expect("OK")
        assert bob.status() == []
        bob.call(abort=ALICES).expect("DENIED")


def test_owners_stay_apart_over_a_restart(daemon, rank_of):
    alice = rank_of(ALICE, 0)
    alice.stop()
    daemon.restart()
    wait_all([rank_of(BOB, 0), rank_of(BOB, 1)])
    with Wire(daemon.socket, ALICE) as wire:
        wire.open(rank=1, ranks=2).expect("PENDING")
    alice.resume()
    wait_all([alice, rank_of(ALICE, 1)])
