"""TLS to a real store, and the store's settings that cannot work."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from harness import DEADLINE_S, MUSTERD, wait_all, wait_until
from harness.cluster import Store, launcher_variables

HAS_TLS = b"libssl.so" in MUSTERD.read_bytes()
needs_tls = pytest.mark.skipif(
    not HAS_TLS, reason="musterd was built without TLS, which needs hiredis 1.0 or later"
)


@pytest.fixture
def pem(folder):
    """pem(name, signer, names) makes name.crt and name.key. Without a signer it is a CA's."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")

    def make(name, signer=None, names="DNS:nobody"):
        command = ["openssl", "req", "-x509", "-noenc", "-subj", f"/CN={name}", "-newkey", "ec"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", f"{name}.crt", "-keyout", f"{name}.key"]
        if signer:
            command += ["-CA", f"{signer}.crt", "-CAkey", f"{signer}.key"]
            command += ["-addext", f"subjectAltName={names}"]
            command += ["-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)

    make("ca")
    make("other-ca")
    make("client", "ca")
    return make


@pytest.fixture
def serve(store, pem, folder, cleanup):
    """serve(names, *options) starts a store that speaks only TLS, on its .port of loopback."""

    def start(names="DNS:localhost", *options):
        pem("server", "ca", names)
        # Bound but not listening, it keeps the port from others, also over a restart.
        held = cleanup.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        files = ["--tls-cert-file", "server.crt", "--tls-key-file", "server.key"]
        files += ["--tls-ca-cert-file", "ca.crt", "--tls-auth-clients", "no"]
        store.kill()
        started = Store(folder, "--bind", "127.0.0.1", "--tls-port", port, *files, *options)
        cleanup.callback(started.kill)
        started.port = port
        return started

    return start


def with_paths(folder, keys):
    return {k: str(folder / v) if k.endswith("_file") else v for k, v in keys.items() if v}


@pytest.fixture
def pair(start_daemon, spawn, folder):
    """pair(store, host, **keys) gives two ranks on two hosts. Files are named within the folder."""

    def start(store, host="localhost", env=None, **keys):
        usual = {"address": f"rediss://{host}:{store.port}", "tls_ca_file": "ca.crt"}
        keys = with_paths(folder, usual | {"lost_after": "30s"} | keys)
        ranks = []
        for rank in range(2):
            config = {"store": keys | {"host_name": f"host{rank}"}}
            daemon = start_daemon(config, env=os.environ | (env or {}))
            ranks.append(spawn(env=launcher_variables(rank, 2, 0, 1)))
            ranks[-1].daemon = daemon
            ranks[-1].ok("open", job="j")
        return ranks

    return start


def assert_refused(ranks, store, *phrases):
    """The wait breaks, the log gives the cause, and the store was told nothing."""
    logs = [rank.daemon.log for rank in ranks]
    ranks[0].call("wait").expect("DIED", "lost the store")
    wait_until(lambda: all(any(phrase in log() for log in logs) for phrase in phrases))
    commands = store.call("INFO", "commandstats")
    assert not any(name in commands for name in ("auth", "script", "subscribe")), commands


@needs_tls
@pytest.mark.parametrize(
    ("names", "host", "keys"),
    [
        ("DNS:localhost", "localhost", {}),
        ("IP:127.0.0.1", "127.0.0.1", {}),
        ("DNS:*.store.test", "127.0.0.1", {"tls_server_name": "a.store.test"}),
    ],
)
def test_hosts_meet_in_a_store_with_the_right_certificate(serve, pair, names, host, keys):
    ranks = pair(serve(names), host, **keys)
    assert [wait_all(ranks)[0].generation for _ in range(3)] == [1, 2, 3]


@needs_tls
def test_the_systems_cas_count_only_without_a_ca_file(serve, pair, folder):
    store, system = serve("IP:127.0.0.1"), {"SSL_CERT_FILE": str(folder / "ca.crt")}
    ranks = pair(store, "127.0.0.1", system, tls_ca_file="other-ca.crt", lost_after="500ms")
    assert_refused(ranks, store, "is not trusted")
    wait_all(pair(store, "127.0.0.1", system, tls_ca_file=None))


@needs_tls
@pytest.mark.parametrize(
    ("names", "keys", "phrase"),
    [
        ("IP:127.0.0.1", {"tls_ca_file": "other-ca.crt"}, "not trusted"),
        ("IP:127.0.0.1", {"tls_ca_file": None}, "see store.tls_ca_file"),
        ("DNS:localhost,IP:127.0.0.2", {}, "not for 127.0.0.1; see store.tls_server_name"),
        ("DNS:b.test,IP:127.0.0.1", {"tls_server_name": "a.test"}, "not for a.test"),
        ("DNS:b.store.test", {"tls_server_name": ".store.test"}, "is no name"),
    ],
)
def test_a_store_with_a_wrong_certificate_is_told_nothing(serve, pair, folder, names, keys, phrase):
    store = serve(names)
    (folder / "password").write_text("secret\n")
    ranks = pair(store, "127.0.0.1", lost_after="500ms", password_file="password", **keys)
    assert_refused(ranks, store, phrase)


@needs_tls
def test_the_addresss_host_name_is_verified_by_default(serve, pair):
    store = serve("DNS:elsewhere.test,IP:127.0.0.1")
    assert_refused(pair(store, lost_after="500ms"), store)


@needs_tls
@pytest.mark.parametrize("signer", [None, "other-ca"])
def test_a_store_that_wants_a_client_certificate_refuses_others(serve, pair, pem, signer):
    store = serve("IP:127.0.0.1", "--tls-auth-clients", "yes")
    pem("stranger", signer)
    keys = {"tls_cert_file": "stranger.crt", "tls_key_file": "stranger.key"} if signer else {}
    ranks = pair(store, "127.0.0.1", lost_after="500ms", **keys)
    assert_refused(ranks, store, "see store.tls_cert_file")


@needs_tls
@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
def test_certificate_user_and_password_work_together(serve, pair, folder, version):
    store = serve("DNS:localhost", "--tls-auth-clients", "yes", "--tls-protocols", version)
    store.call("ACL", "SETUSER", "muster", "on", ">sesame", "~muster:*", "&muster:*", "+@all")
    store.call("ACL", "SETUSER", "default", "off")
    (folder / "password").write_text("sesame\n")
    keys = {"tls_cert_file": "client.crt", "tls_key_file": "client.key"}
    wait_all(pair(store, user="muster", password_file="password", **keys))


@needs_tls
def test_reconnects_break_nothing_and_take_renewed_files(serve, pair, pem, folder, new_ledger):
    def renew():
        pem("ca")
        pem("server", "ca", "DNS:localhost")
        pem("client", "ca")
        both = (folder / "client.crt").read_text() + (folder / "client.key").read_text()
        (folder / "both.pem").write_text(both)

    renew()
    store = serve("DNS:localhost", "--tls-auth-clients", "yes")
    ranks = pair(store, tls_cert_file="both.pem")
    wait_all(ranks)
    ledger = new_ledger(2)
    runs = [rank.send("run", ledger=ledger, mix_forms=1) for rank in ranks]
    for fault in (
        lambda: store.call("CLIENT", "KILL", "TYPE", "normal"),
        lambda: store.call("CLIENT", "KILL", "TYPE", "pubsub"),
        store.restart,
        lambda: (renew(), store.restart()),
    ):
        fault()
        goal = ledger.passed() + 50
        wait_until(lambda goal=goal: ledger.passed() >= goal or any(run.poll() for run in runs))
    ranks[1].kill()
    runs[0].expect("DIED", "rank 1")
    assert ledger.breaches() == []


@pytest.fixture
def refusal(store, folder):
    """What the daemon says of these keys of `store`, alike at its start and with --check."""

    def run(**keys):
        config = folder / "config.yaml"
        config.write_text(json.dumps({"store": with_paths(folder, keys)}))
        command = [MUSTERD, "--config", config, "--socket", folder / "s"]
        started, checked = (
            subprocess.run(
                command + more, capture_output=True, text=True, timeout=DEADLINE_S, check=False
            )
            for more in ([], ["--check"])
        )
        assert (started.returncode, checked.returncode) == (1, 1)
        assert started.stderr == checked.stderr and started.stderr.count("\n") == 1
        return started.stderr

    return run


@needs_tls
@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"tls_ca_file": "none"}, "store.tls_ca_file: cannot read"),
        ({"tls_ca_file": "sanitizers"}, "it is no file"),
        ({"tls_ca_file": "ca.key"}, "the CAs to trust"),
        ({"tls_key_file": "client.key"}, "set store.tls_cert_file"),
        ({"tls_cert_file": "client.key"}, "this host's certificate"),
        ({"tls_cert_file": "client.crt"}, "store.tls_key_file: "),
        ({"tls_cert_file": "client.crt", "tls_key_file": "ca.key"}, "that certificate's key"),
        ({"tls_cert_file": "client.crt", "tls_key_file": "locked.key"}, "without a passphrase"),
    ],
)
def test_files_that_cannot_work_stop_the_daemon(refusal, pem, folder, keys, phrase):
    lock = ["openssl", "pkey", "-in", "client.key", "-out", "locked.key", "-aes128"]
    subprocess.run([*lock, "-passout", "pass:sesame"], cwd=folder, check=True)
    assert phrase in refusal(address="rediss://127.0.0.1:1", **keys)


@pytest.mark.skipif(HAS_TLS, reason="musterd was built with TLS")
@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
def test_a_daemon_without_tls_refuses_a_tls_address(refusal, scheme):
    assert "built without TLS, against hiredis" in refusal(address=f"{scheme}://127.0.0.1:1")


@pytest.mark.parametrize("key", ["tls_ca_file", "tls_cert_file", "tls_key_file", "tls_server_name"])
def test_tls_keys_never_go_with_a_plain_address(refusal, key):
    assert "write it as rediss://" in refusal(address="redis://127.0.0.1:1", **{key: "x"})


def test_a_password_in_the_address_is_refused_and_not_logged(refusal):
    said = refusal(address="rediss://muster:sesame@127.0.0.1:1")
    assert "store.password_file" in said and "sesame" not in said
