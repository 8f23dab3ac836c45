"""Tells how a job ended, by e-mail or to a webhook."""

import argparse
import contextlib
import email.message
import email.utils
import functools
import json
import os
import re
import smtplib
import socket
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

from resnet.common.base import waiting
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.tools.cloud_tools import actions, job_store
from resnet.tools.cloud_tools.job_store import Record

PASSWORD = "RESNET_SMTP_PASSWORD"
PAUSES = (2.0, 10.0)
_SECONDS, _SECONDS_TO_READ, _LOG_LINES, _MOST_REPORT_BYTES = 30, 240, 40, 10 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_MAIL_FLAGS = ("smtp_host", "smtp_port", "smtp_user", "smtp_security", "email_from")
_ADDRESS = actions.matching(r"[\w.+'-]+@[\w.-]+", "an e-mail address")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--email", action="append", type=_ADDRESS, help="where to mail the result; may be repeated")
    parser.add_argument(
        "--email_from", type=_ADDRESS, help="default: the SMTP user if that is an address, else the first --email"
    )
    parser.add_argument("--smtp_host")
    parser.add_argument("--smtp_port", type=int, help="default: 587")
    parser.add_argument("--smtp_user", help=f"its password is read from {PASSWORD}, and never stored")
    parser.add_argument(
        "--smtp_security", choices=("starttls", "tls", "none"), help="default: tls on port 465, else starttls"
    )
    parser.add_argument("--webhook", help="an https address that gets the result as JSON")


def from_flags(flags: argparse.Namespace) -> dict[str, Any]:
    notify: dict[str, Any] = {}
    if flags.email:
        port = flags.smtp_port or 587
        security = flags.smtp_security or ("tls" if port == 465 else "starttls")
        if not flags.smtp_host or not 0 < port < 65536:
            raise UserError("--email needs --smtp_host, and a port from 1 to 65535.")
        if security == "none" and (flags.smtp_host not in _LOOPBACK or flags.smtp_user):
            raise UserError("--smtp_security=none is only for a server on this machine that needs no password.")
        if flags.smtp_user and not os.environ.get(PASSWORD):
            raise UserError(f"--smtp_user needs its password in the environment variable {PASSWORD}.")
        sender = flags.email_from or (flags.smtp_user if "@" in (flags.smtp_user or "") else flags.email[0])
        notify["email"] = {"to": flags.email, "from": sender, "host": flags.smtp_host, "port": port}
        notify["email"] |= {"user": flags.smtp_user, "security": security}
    elif given := [name for name in _MAIL_FLAGS if getattr(flags, name)]:
        raise UserError(f"--{given[0]} has no effect without --email.")
    if flags.webhook:
        try:
            address = urllib.parse.urlsplit(flags.webhook)
        except ValueError:
            address = urllib.parse.urlsplit("")
        if not address.hostname or (
            address.scheme != "https" and (address.scheme != "http" or address.hostname not in _LOOPBACK)
        ):
            raise UserError("--webhook must be an https address, or an http one on this machine.")
        notify["webhook"] = flags.webhook
    return notify


def _outputs(model_dir: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, name in (("result", "eval_results.json"), ("verdict", "verdict.json"), ("report_html", "report.html")):
        with contextlib.suppress(OSError, ValueError):
            data = files.read_bytes(files.join(model_dir, name), _MOST_REPORT_BYTES)
            if len(data) < _MOST_REPORT_BYTES:
                found[key] = json.loads(data) if name.endswith(".json") else data.decode()
    return found


def _content(record: Record) -> dict[str, Any]:
    content: dict[str, Any] = {
        name: getattr(record, name) for name in ("id", "name", "state", "exit_status", "restarts", "model_dir")
    }
    content["host"] = socket.gethostname()
    if record.state == "succeeded" and record.model_dir:
        with contextlib.suppress(Exception):  # The news matters more than its details.
            content |= waiting.call(lambda: _outputs(record.model_dir), _SECONDS_TO_READ)
    if "result" not in content:
        content["log_tail"] = job_store.log_tail(record, _LOG_LINES)
    accuracy = content.get("result", {}).get("top_1_accuracy")
    text = f"Job {record.id} ({record.name}) {record.state}" + (
        f": top-1 {accuracy:.2%}" if accuracy is not None else ""
    )
    return content | {"text": re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", " ", text)}


def _mail(server: dict[str, Any], content: dict[str, Any]) -> None:
    message = email.message.EmailMessage()
    # An encoded word in a job's name would otherwise be decoded into the header.
    message["Subject"] = content["text"].replace("=?", "= ?")
    message["From"], message["To"], message["Date"] = server["from"], ", ".join(server["to"]), email.utils.formatdate()
    domain = server["from"].rpartition("@")[2]  # It also greets the server: Google's relay turns away "localhost".
    message["Message-ID"] = email.utils.make_msgid(domain=domain)
    lines = [content["text"], ""]
    lines += [f"{key}: {content[key]}" for key in ("host", "model_dir", "exit_status", "restarts")]
    lines += [f"{key}: {value}" for key, value in content.get("result", {}).items() if key != "format_version"]
    lines += ["", content.get("verdict", {}).get("advice", ""), content.get("log_tail", "")]
    message.set_content("\n".join(lines).encode(errors="backslashreplace").decode(), cte="quoted-printable")
    if "report_html" in content:
        message.add_attachment(content["report_html"], subtype="html", filename="report.html", cte="base64")
    context, place = ssl.create_default_context(), (server["host"], server["port"], domain)
    if server["user"] and not os.environ.get(PASSWORD):
        raise UserError(f"{PASSWORD} is not set")
    with_tls = functools.partial(smtplib.SMTP_SSL, context=context)
    with (with_tls if server["security"] == "tls" else smtplib.SMTP)(*place, timeout=_SECONDS) as smtp:
        if server["security"] == "starttls":
            smtp.starttls(context=context)
        if server["user"]:
            smtp.login(server["user"], os.environ[PASSWORD])
        smtp.send_message(message)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as an empty GET, and count as sent."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def _post(url: str, content: dict[str, Any]) -> None:
    request = urllib.request.Request(url, json.dumps(content).encode(), {"Content-Type": "application/json"})
    direct = [urllib.request.ProxyHandler({})] if urllib.parse.urlsplit(url).hostname in _LOOPBACK else []
    urllib.request.build_opener(_NoRedirects, *direct).open(request, timeout=_SECONDS).close()


def _with_retries(attempt: Callable[[], None], secrets: list[str]) -> str:
    for pause in (*PAUSES, None):
        try:
            attempt()
            return "sent"
        except Exception as error:  # Whatever it is, the job's own outcome stands.
            cause = f"{type(error).__name__}: {error}"
            if pause is None or isinstance(
                error, UserError | smtplib.SMTPAuthenticationError | ssl.SSLCertVerificationError
            ):
                break
            time.sleep(pause)
    for secret in filter(None, secrets):
        cause = cause.replace(secret, "...")
    return f"not sent ({cause[:300]})"


def send(record: Record) -> dict[str, str]:
    """Returns how each notice went."""
    if not record.notify:
        return {}
    senders: dict[str, Callable[[Any, dict[str, Any]], None]] = {"email": _mail, "webhook": _post}
    content = _content(record)
    secrets = [os.environ.get(PASSWORD, ""), record.notify.get("webhook", "")]
    return {
        kind: _with_retries(functools.partial(senders[kind], where, content), secrets)
        for kind, where in record.notify.items()
    }
