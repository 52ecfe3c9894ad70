"""A board for the tests: their own sshd on loopback, which runs aarch64 programs under qemu."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from processes import wait_until

SSHD = "/usr/sbin/sshd"
NEEDED = (SSHD, "ssh", "ssh-keygen", "qemu-aarch64", "aarch64-linux-gnu-g++")


@dataclass(frozen=True)
class Board:
    """`temp` is its temporary folder, and `profile` a script that each login runs."""

    address: str
    folder: Path
    server: psutil.Process

    @property
    def temp(self):
        return self.folder / "it's $(a) temp"

    @property
    def profile(self):
        return self.folder / "profile"

    def runners(self):
        found = []
        for each in psutil.process_iter(["cmdline", "cwd"]):
            is_there = (each.info["cwd"] or "").startswith(str(self.temp))
            found += [each] if is_there and "qemu-aarch64" in each.info["cmdline"][:1] else []
        return found

    def drop_connections(self):
        for each in self.server.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if each.name().startswith("sshd"):
                    each.kill()


def _script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(folder):
    """Start the board, and put an `ssh` on PATH that reads the tests' own configuration."""
    if missing := [each for each in NEEDED if not shutil.which(each)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"there is no {missing[0]}")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    port = free_port()
    _script(folder / "board/uname", '[ "$1" = -m ] && echo aarch64 || exec /bin/uname "$@"')
    _script(
        folder / "login",
        f"""echo Welcome to the board
export PATH={folder}/board:/usr/bin:/bin TMPDIR={folder}/"it's \\$(a) temp"
export ET_EXPLORER_PREFIX="qemu-aarch64 -L /usr/aarch64-linux-gnu"
. {folder}/profile
eval "$SSH_ORIGINAL_COMMAND\"""",
    )
    (folder / "sshd_config").write_text(f"""
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
DisableForwarding yes
ForceCommand {folder}/login
""")
    host_key = (folder / "host_key.pub").read_text()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}")
    (folder / "ssh_config").write_text(f"""
Host board stranger
    HostName 127.0.0.1
    Port {port}
Host stranger
    UserKnownHostsFile /dev/null
Host *
    IdentityFile {folder}/user_key
    IdentitiesOnly yes
    UserKnownHostsFile {folder}/known_hosts
    StrictHostKeyChecking yes
    BatchMode yes
""")
    _script(folder / "host/ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with (
        (folder / "sshd.log").open("w") as log,
        subprocess.Popen([SSHD, "-D", "-e", "-f", folder / "sshd_config"], stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            board = Board(f"ssh://{getpass.getuser()}@board", folder, psutil.Process(server.pid))
            board.temp.mkdir()
            board.profile.write_text("")
            wait_until(lambda: (folder / "sshd.log").read_text())
            patch.setenv("PATH", f"{folder / 'host'}:{os.environ['PATH']}")
            yield board
        finally:
            server.terminate()
