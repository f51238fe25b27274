"""Formatting of alert messages, and their delivery to a chat, mailbox, pager or webhook through Apprise.

Messages leave the hospital, so they contain rooms and times but no case data.
"""

import logging
import re
from hashlib import blake2b
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat
from apprise.conversion import convert_between
from apprise.plugins.pagerduty import NotifyPagerDuty

from orcast.common.errors import OrcastError
from orcast.config.secrets import Secret
from orcast.notify.state import NotificationKind
from orcast.schemas.rooms import Alert

_ZERO_WIDTH_SPACE = "\u200b"
# The positions at which a zero-width space disables a mention, a Markdown link, a URL or a bare domain name.
_MARKUP_PATTERN = re.compile(r"(?<=@)|(?<=\])(?=[(\[])|(?<=:)(?=//)|(?<=\w\.)(?=[^\W\d_]{2})")
_HTTP_STATUS_PATTERN = re.compile(r"\berror=(\d{3})\b")
_TITLES: dict[NotificationKind, str] = {
    "raised": "orcast alert",
    "escalated": "orcast alert, not yet seen",
    "cleared": "orcast all clear",
}

# Apprise's default is 4 seconds, after which a slow service that has accepted the message would get it again.
_SOCKET_TIMEOUT_SECONDS = 45
_SEND_TIMEOUT_SECONDS = 180


class MessageContent(NamedTuple):
    """A message to send.

    Attributes:
        title: A constant title.
        text: The plain text.
        notify_type: Apprise's type, which sets a chat's colour or a pager's severity.
        link: A URL to append to the text.
        incident_key: Identifies the incident that a paging service opens, and resolves on a `success` message.
    """

    title: str
    text: str
    notify_type: Literal["info", "success", "warning", "failure"]
    link: str | None = None
    incident_key: str | None = None


TEST_MESSAGE = MessageContent(
    "orcast test", "This is a test from orcast. Alerts about operating rooms will reach you here.", "info"
)


def format_alert_message(
    alert: Alert, kind: NotificationKind, *, include_site: bool, board_url: str | None
) -> MessageContent:
    """Build the message for an alert, with its case id redacted.

    Args:
        alert: The alert to describe.
        kind: The reason for the notification, which selects the title.
        include_site: Whether to prefix the text with the site's name.
        board_url: The board's URL, for a link to the alert's site and room, unless the alert has cleared.
    """
    # Titles are constant, because some services parse them as markup and email puts them in a header.
    text = _redact_case_id(alert)
    if include_site and alert.site:
        text = f"{alert.site}: {text}"
    text = _MARKUP_PATTERN.sub(_ZERO_WIDTH_SPACE, " ".join(text.split()))
    if kind == "cleared":
        return MessageContent(_TITLES[kind], text, "success", incident_key=alert.id)
    link = _build_link(board_url, alert) if board_url else None
    return MessageContent(_TITLES[kind], text, "failure" if kind == "escalated" else "warning", link, alert.id)


def _build_link(board_url: str, alert: Alert) -> str:
    parts = urlsplit(board_url)
    parameters = {name: value for name, value in (("site", alert.site), ("room", alert.room)) if value}
    return parts._replace(query=urlencode(dict(parse_qsl(parts.query)) | parameters)).geturl()


def _redact_case_id(alert: Alert) -> str:
    """Return the message of `alert` without its case id, which some hospitals derive from the patient's number."""
    if alert.case_id is None:
        return alert.message
    case_id = re.escape(alert.case_id)
    message = re.sub(rf"\bCase {case_id}(?!\w)", "A case", alert.message)
    return re.sub(rf"\bcase {case_id}(?!\w)", "a case", message)


class Destination:
    """A client for one Apprise URL.

    Args:
        name: The destination's name in the settings.
        url: The Apprise URL. It is a secret, and appears in no error message.

    Raises:
        OrcastError: If `url` cannot be read or is not an Apprise URL.
    """

    def __init__(self, name: str, url: Secret) -> None:
        self.name = name
        # A redirect could leak the secret to another host, and an icon would be fetched from Apprise's website.
        self._asset = AppriseAsset(app_id="orcast", app_desc="orcast", http_redirects=False, image_url_mask="")
        self._url = _add_default_options(url.read_value())
        self._create_service()

    def _create_service(self) -> NotifyBase:
        service = Apprise.instantiate(self._url, asset=self._asset)
        if service is None:
            raise OrcastError(
                f"the secret of destination {self.name!r} is not an Apprise URL; expected a form such as slack://..."
            )
        return service

    def send_message(self, content: MessageContent, delivered_recipients: set[str] | None = None) -> None:
        """Send `content`, and wait for the service to accept it.

        Args:
            content: The message.
            delivered_recipients: Digests of the URL's recipients to skip, since they accepted an earlier attempt. Those
                that accept this attempt are added, even if it fails for others.

        Raises:
            OrcastError: If the delivery fails or times out. The message quotes no part of the URL.
        """
        service = self._create_service()
        _track_recipients(service, set() if delivered_recipients is None else delivered_recipients)
        if isinstance(service, NotifyPagerDuty) and content.incident_key:
            service.dedup = content.incident_key
            service.action = "resolve" if content.notify_type == "success" else "trigger"
        body, body_format = content.text, NotifyFormat.TEXT
        if content.link and service.notify_format == NotifyFormat.MARKDOWN:
            # Apprise would escape the link along with the text.
            body_format = NotifyFormat.MARKDOWN
            escaped_text = convert_between(NotifyFormat.TEXT, body_format, body)  # type: ignore[no-untyped-call]
            body = f"{escaped_text}\n\n[Open the board]({content.link})"
        elif content.link:
            body += f"\n{content.link}"
        result = Apprise(service, asset=self._asset).notify(
            body, content.title, notify_type=content.notify_type, body_format=body_format, timeout=_SEND_TIMEOUT_SECONDS
        )
        if not result:
            raise OrcastError(_describe_failure(" ".join(entry.message for entry in result.logs())))


def _add_default_options(url: str) -> str:
    """Return the Apprise `url` with orcast's defaults for the options that it does not set."""
    address, _, query = url.partition("?")
    options = dict.fromkeys(("cto", "rto"), str(_SOCKET_TIMEOUT_SECONDS))
    if re.match(r"workflows?://[^/]+\.powerplatform\.com\b", address):
        options["pa"] = "yes"  # These hosts do not serve the legacy path.
    defaults = {name: value for name, value in options.items() if name not in dict(parse_qsl(query))}
    return f"{address}?{'&'.join(filter(None, (query, urlencode(defaults))))}"


def _track_recipients(service: NotifyBase, delivered_recipients: set[str]) -> None:
    """Make `service` record its deliveries in `delivered_recipients`. Apprise's own record lasts only for one call."""

    def compute_digest(key: object, per_message: bool) -> str:
        # The slot also identifies the part of a message that was split for its length.
        return blake2b(repr(service._slot(key, per_message)).encode(), digest_size=8).hexdigest()

    vars(service).update(
        is_delivered=lambda key, per_message=False: compute_digest(key, per_message) in delivered_recipients,
        mark_delivered=lambda key, per_message=False: delivered_recipients.add(compute_digest(key, per_message)),
    )


def _describe_failure(log_text: str) -> str:
    """Classify Apprise's `log_text`, which can quote keys and recipients and is therefore never returned."""
    if match := _HTTP_STATUS_PATTERN.search(log_text):
        return f"the service responded with status {match[1]}"
    if "connection error" in log_text.lower():
        return "the connection failed or timed out"
    return "the service did not accept the message for every recipient"


def disable_apprise_logging() -> None:
    """Disable Apprise's log, which contains parts of URLs. `Destination.send_message` reports failures itself."""
    logger = logging.getLogger("apprise")
    logger.addHandler(logging.NullHandler())
    logger.propagate = False
