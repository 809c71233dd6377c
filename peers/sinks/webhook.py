"""Posts alerts to a Slack or Discord webhook. One JSON body suits both: Slack reads `text`, and Discord `content`."""

import logging
import re
from urllib.parse import urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from loguru import logger

from swarmpulse.peers.sinks.worker import SinkUpdate
from swarmpulse.swarm.runtime.version import VERSION

_TIMEOUT = 5.0
_MOST_REDIRECTS = 5
_THANKED = 3
# Look-alikes for what could end a code span, mention someone, or open one of Slack's links.
_DEFUSED = str.maketrans({"`": "'", "@": "\uff20", "<": "\u2039", ">": "\u203a", "&": "\uff06", "\\": "\uff3c"})

logging.getLogger("urllib3.connectionpool").addFilter(lambda record: "Retrying" not in record.msg)  # it leaks the URL


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Rounds up a fractional Retry-After, which Discord may send and urllib3 would reject."""
        return super().parse_retry_after(
            re.sub(r"^\s*(\d+)\.\d*\s*$", lambda whole: str(int(whole[1]) + 1), retry_after)
        )

    def sleep_for_retry(self, response: urllib3.BaseHTTPResponse) -> bool:
        if seconds := self.get_retry_after(response):
            logger.info("The webhook is busy, so its message waits for {:.0f} s.", seconds)
        return super().sleep_for_retry(response)


_RETRIES = _Retry(
    total=None,
    connect=2,
    read=2,
    other=2,
    status=6,
    backoff_factor=0.5,
    backoff_max=2,
    allowed_methods=["POST"],
    status_forcelist=[429, *range(500, 600)],
    raise_on_status=False,
)


class Webhook:
    """A sink that posts each alert."""

    def __init__(self, url: str) -> None:
        self._url = url

    def log(self, update: SinkUpdate) -> None:
        if update.alert is None:
            return
        text = message(update)
        body = {"text": text, "content": text, "allowed_mentions": {"parse": []}, "unfurl_links": False}
        url = self._url
        for _ in range(_MOST_REDIRECTS + 1):  # urllib3 would follow some redirects without the body
            reply = _post(url, body)
            if not (location := reply.get_redirect_location()):
                break
            secure = url.startswith("https:")
            url = urljoin(url, location)
            if not url.startswith("https:" if secure else ("https:", "http:")):
                raise OSError("it redirects to an address that is not HTTPS")
        if not 200 <= reply.status < 300:
            raise OSError(f"HTTP error {reply.status}")

    def close(self) -> None:
        pass


def _post(url: str, body: object) -> urllib3.BaseHTTPResponse:
    parts = urllib3.util.parse_url(url)
    proxy = None if proxy_bypass(parts.host or "") else getproxies().get(parts.scheme or "")
    headers = {"User-Agent": f"swarmpulse/{VERSION}"}  # Discord blocks HTTP libraries' default user agents
    with urllib3.ProxyManager(proxy) if proxy else urllib3.PoolManager() as pool:
        try:
            return pool.request(
                "POST", url, json=body, headers=headers, retries=_RETRIES, redirect=False, timeout=_TIMEOUT
            )
        except urllib3.exceptions.MaxRetryError as error:  # its own text has the URL, which is a secret
            raise OSError(error.reason) from None


def message(update: SinkUpdate) -> str:
    status = update.status
    figures = [f"step {status.step:,}"] if status.step is not None else []
    figures += [f"loss {status.loss:.4g}"] if status.loss is not None else []
    figures += [f"{status.credit:,} samples", f"{len(status.peers):,} contributors"]
    lines = [
        f"Run `{status.run_id}` {(update.alert or '').translate(_DEFUSED)}.",
        ", ".join(figures).capitalize() + ".",
    ]
    if top := [f"`{peer.label.translate(_DEFUSED)}`" for peer in status.peers[:_THANKED] if peer.credit]:
        lines.append(f"Most samples: {', '.join(top)}")
    return "\n".join(lines)
