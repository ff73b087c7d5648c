# Settings for musterd. Every key is optional, and the values shown are the defaults.
# The system's daemon reads /etc/muster/musterd.yaml. Try a file with: musterd --check --config FILE
# SIGHUP or `systemctl reload musterd` applies changes, except to socket, state_dir or store.
version: 1

# Where to listen. --socket wins over this. With another path, set $MUSTER_SOCKET for clients.
#socket: /run/muster/muster.sock

# The folder for files that outlive a job. --state-dir wins over this.
#state_dir: /var/lib/muster

# Besides root, members of this group may see and abort every user's barriers. It is a name or a
# number, and there is none by default.
#admin_group: adm

# Durations need a unit: ms, s, m, h or d.
# The timeout of a wait whose rank sets none.
default_timeout: 10m
# A wait this long is logged with the missing ranks, and shown as late. It breaks nothing.
warn_after: 10s

# Each broken barrier leaves a file in the state folder. A user's oldest files go first.
incidents:
  keep_for: 30d
  size_per_user: 64MiB

# Past a limit, that user gets MUSTER_E_LIMIT and the others go on.
limits:
  # Each rank takes one connection for each barrier that it has open.
  connections_per_user: 16384
  barriers_per_user: 4096
  # Barriers, their history, and replies that wait to be read. Units: KiB, MiB, GiB or TiB.
  memory_per_user: 8GiB

# Prometheus metrics at http://ADDRESS:PORT/metrics, with no password.
# `muster metrics` works without a port.
metrics:
  # 0 serves no HTTP.
  port: 0
  # 0.0.0.0 lets other hosts in.
  address: 127.0.0.1

# Valkey or Redis, for barriers that span hosts. Without one, `muster exec` starts a private store
# for each such job. A change needs a restart.
store:
  # HOST:PORT, rediss://HOST:PORT for TLS, or the path of a Unix socket.
  #address: store.example:6379
  #user: muster
  #password_file: /etc/muster/store-password
  # The TLS files are in PEM. Under systemd, none may be in /home, /root or /tmp.
  # The store's certificate must come from a CA in this file, by default from one of the system's.
  #tls_ca_file: /etc/muster/store-ca.pem
  # The store's certificate must be for this name, by default the address's HOST.
  #tls_server_name: store.example
  # This host's certificate, if the store asks for one. Give the key if it is in another file.
  #tls_cert_file: /etc/muster/store-cert.pem
  #tls_key_file: /etc/muster/store-key.pem
  # What messages call this host. By default, its host name.
  #host_name: node1
  # A host or store that is silent for this long counts as lost. Barriers that wait for it break.
  lost_after: 30s
  # A host whose clock is further than this from the store's is reported.
  max_clock_skew: 500ms
