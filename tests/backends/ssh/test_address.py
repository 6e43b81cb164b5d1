import pytest

import fxsplit
from fxsplit.backends.ssh.address import Address, SshHost, parse_address


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("ssh://box/cuda:0", Address(SshHost("box"), "cuda:0")),
        (" SSH://Ubuntu@my-Box.example:2222/CUDA:1/ ", Address(SshHost("my-Box.example", "Ubuntu", 2222), "cuda:1")),
        ("ssh://[::1]:22/cpu", Address(SshHost("::1", port=22), "cpu")),
        ("ssh://a@b.org@box/cpu", Address(SshHost("box", "a@b.org"), "cpu")),
        ("ssh://box/cpu?python=~/My%20Env/bin/python", Address(SshHost("box", python="~/My Env/bin/python"), "cpu")),
    ],
)
def test_a_url_is_read_as_people_write_it(url, address):
    assert parse_address(url) == address == parse_address(str(address))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ssh://-v/cpu", "The host"),
        ("ssh://%2Dv/cpu", "The host"),
        ("ssh://a b/cpu", "The host"),
        ("ssh://$(true)/cpu", "The host"),
        ("ssh:///cpu", "The host"),
        ("ssh://-v@box/cpu", "The user"),
        ("ssh://`true`@box/cpu", "The user"),
        ("ssh://box:70000/cpu", "The port"),
        ("ssh://box:-1/cpu", "The port"),
        ("ssh://box", "the host's device"),
        ("ssh://box/cpu;true", "the host's device"),
        ("ssh://box/cpu?python=-c", "one option"),
        ("ssh://box/cpu?python=python;true", "one option"),
        ("ssh://box/cpu?python=python%0Atrue", "one option"),
        ("ssh://box/cpu?python=$HOME/python", "one option"),
        ("ssh://box/cpu?key=a.pem", "one option"),
        ("ssh:box/cpu", "begin with"),
        ("ssh://" + "a" * 2000 + "/cpu", "at most"),
    ],
)
def test_no_part_of_a_url_can_be_an_option_or_shell_syntax(url, cause):
    with pytest.raises(fxsplit.FxsplitError, match=cause):
        parse_address(url)


def test_a_password_is_refused_and_not_repeated():
    with pytest.raises(fxsplit.FxsplitError, match="no password") as raised:
        parse_address("ssh://me:hunter2@box/cpu")
    assert "hunter2" not in str(raised.value)
