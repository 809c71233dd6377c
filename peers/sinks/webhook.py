"""One JSON body that suits both chats: Slack reads `text`, and Discord `content`."""

import json
import time
import urllib.error
import urllib.request

from swarmpulse.peers.sinks.outlet import Reading
from swarmpulse.swarm.version import VERSION

_TIMEOUT = 5.0
_PAUSES = (1.0, 4.0)
_THANKED = 3
# Look-alikes for what could end a code span, mention someone, or open one of Slack's links.
_DEFUSED = str.maketrans({"`": "'", "@": "\uff20", "<": "\u2039", ">": "\u203a", "&": "\uff06", "\\": "\uff3c"})


class Webhook:
    def __init__(self, url: str) -> None:
        self._url = url

    def log(self, reading: Reading) -> None:
        if reading.alert is None:
            return
        text = message(reading)
        body = {"text": text, "content": text, "allowed_mentions": {"parse": []}, "unfurl_links": False}
        headers = {"Content-Type": "application/json", "User-Agent": f"swarmpulse/{VERSION}"}  # Discord bars urllib's
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        for pause in (*_PAUSES, None):
            try:
                urllib.request.urlopen(request, timeout=_TIMEOUT).close()
                return
            except OSError as error:
                refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
                if pause is None or refused:
                    raise
                time.sleep(pause)

    def close(self) -> None:
        pass


def message(reading: Reading) -> str:
    status = reading.status
    figures = [f"step {status.step:,}"] if status.step is not None else []
    figures += [f"loss {status.loss:.4g}"] if status.loss is not None else []
    figures += [f"{status.samples_total:,} samples", f"{len(status.peers):,} contributors"]
    lines = [
        f"Run `{status.run_id}` {(reading.alert or '').translate(_DEFUSED)}.",
        ", ".join(figures).capitalize() + ".",
    ]
    if top := [f"`{peer.label.translate(_DEFUSED)}`" for peer in status.peers[:_THANKED] if peer.samples_total]:
        lines.append(f"Most samples: {', '.join(top)}")
    return "\n".join(lines)
