"""A device's address, as users type it."""

import pytest

from explorer.arguments import Settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Local ", "local"),
        ("SSH://pi@board.local:2222/", "ssh://pi@board.local:2222"),
        ("ssh://me@corp.example@jump", "ssh://me@corp.example@jump"),
        ("ssh://[fe80::1%eth0]:22", "ssh://[fe80::1%eth0]:22"),
        ("adb://", "adb"),
        ("adb://192.0.2.1:5555", "adb://192.0.2.1:5555"),
    ],
)
def test_an_address_has_one_spelling(typed, meant):
    assert Settings(device=typed, runner=__file__).device == meant


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"device": "pi@board"}, "write 'ssh://pi@board'"),
        ({"device": "cuda"}, "not a torch device"),
        ({"device": "ssh://-oProxyCommand=x"}, "device must be"),
        ({"device": "ssh://-x@board"}, "device must be"),
        ({"device": "ssh://board:99999"}, "device must be"),
        ({"device": "ssh://pi:secret@board"}, "device must be"),
        ({"device": "adb://-d"}, "device must be"),
        ({"device": "adb"}, "benchmark_android.sh"),
        ({"runner": __file__}, "runner needs a device"),
        ({"device": "local", "runner": "absent"}, "there is no file"),
        ({"device": "local", "contenders": "torch.compile"}, "no contender on a device"),
    ],
)
def test_a_wrong_one_is_refused_with_the_reason(arguments, words):
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        Settings(**arguments)
