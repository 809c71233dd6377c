import pytest

from swarmpulse.peers.loop.failures import failure_of


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (RuntimeError("CUDA out of memory.\nTried 2 GiB/s"), "RuntimeError: CUDA out of memory. Tried 2 GiB/s"),
        (OSError("Cannot read '/home/ada lovelace/my data/a.txt': no"), "OSError: Cannot read 'a.txt': no"),
        (ValueError("got 403 from https://host/x?token=secret today"), "ValueError: got 403 from a URL today"),
        (KeyError(), "KeyError"),
    ],
)
def test_the_swarm_is_told_why_but_of_no_folder_or_url(error, told):
    assert failure_of(error).failure == f"training raised {told}"
