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
from resnet.tools.cloud_tools.job_store import JobRecord

PASSWORD_VARIABLE = "RESNET_SMTP_PASSWORD"
_RETRY_PAUSES = (2.0, 10.0)
_PERMANENT_ERRORS = (UserError, smtplib.SMTPAuthenticationError, ssl.SSLCertVerificationError)
_SEND_TIMEOUT_SECONDS = 30
_READ_TIMEOUT_SECONDS = 240
_LOG_LINES = 40
_MAX_OUTPUT_BYTES = 10 * 2**20
_OUTPUT_FILES = {"result": "eval_results.json", "verdict": "verdict.json", "report_html": "report.html"}
_UNFIT_FOR_A_HEADER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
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
    parser.add_argument("--smtp_user", help=f"its password is read from {PASSWORD_VARIABLE}, and never stored")
    parser.add_argument(
        "--smtp_security", choices=("starttls", "tls", "none"), help="default: tls on port 465, else starttls"
    )
    parser.add_argument("--webhook", help="an https address that gets the result as JSON")


def _sender(flags: argparse.Namespace) -> str:
    if flags.email_from:
        return flags.email_from
    if flags.smtp_user and "@" in flags.smtp_user:
        return flags.smtp_user
    return flags.email[0]


def _email_destination(flags: argparse.Namespace) -> dict[str, Any]:
    port = flags.smtp_port or 587
    default_security = "tls" if port == 465 else "starttls"
    security = flags.smtp_security or default_security
    if not flags.smtp_host or not 0 < port < 65536:
        raise UserError("--email needs --smtp_host, and a port from 1 to 65535.")
    if security == "none" and (flags.smtp_host not in _LOOPBACK or flags.smtp_user):
        raise UserError("--smtp_security=none is only for a server on this machine that needs no password.")
    if flags.smtp_user and not os.environ.get(PASSWORD_VARIABLE):
        raise UserError(f"--smtp_user needs its password in the environment variable {PASSWORD_VARIABLE}.")
    return {
        "to": flags.email,
        "from": _sender(flags),
        "host": flags.smtp_host,
        "port": port,
        "user": flags.smtp_user,
        "security": security,
    }


def _is_safe_webhook(url: str) -> bool:
    """Returns whether what is posted there stays private on its way."""
    try:
        address = urllib.parse.urlsplit(url)
    except ValueError:
        return False
    if address.scheme == "http":
        return address.hostname in _LOOPBACK
    return address.scheme == "https" and bool(address.hostname)


def destinations(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns where each kind of notice goes, for a job's `notify`. Raises UserError for flags that cannot work."""
    notify: dict[str, Any] = {}
    if flags.email:
        notify["email"] = _email_destination(flags)
    else:
        for name in _MAIL_FLAGS:
            if getattr(flags, name):
                raise UserError(f"--{name} has no effect without --email.")
    if flags.webhook:
        if not _is_safe_webhook(flags.webhook):
            raise UserError("--webhook must be an https address, or an http one on this machine.")
        notify["webhook"] = flags.webhook
    return notify


def _read_outputs(model_dir: str) -> dict[str, Any]:
    """Returns those of the run's outputs that can be read and are not too large."""
    outputs: dict[str, Any] = {}
    for key, name in _OUTPUT_FILES.items():
        with contextlib.suppress(OSError, ValueError):
            data = files.read_bytes(files.join(model_dir, name), _MAX_OUTPUT_BYTES)
            if len(data) < _MAX_OUTPUT_BYTES:
                outputs[key] = json.loads(data) if name.endswith(".json") else data.decode()
    return outputs


def _content(record: JobRecord) -> dict[str, Any]:
    """Returns the webhook's JSON, from which the mail is made too."""
    content: dict[str, Any] = {
        "id": record.id,
        "name": record.name,
        "state": record.state,
        "exit_status": record.exit_status,
        "restarts": record.restarts,
        "model_dir": record.model_dir,
        "host": socket.gethostname(),
    }
    if record.state == "succeeded" and record.model_dir:
        with contextlib.suppress(Exception):  # The news matters more than its details.
            content |= waiting.call(lambda: _read_outputs(record.model_dir), _READ_TIMEOUT_SECONDS)
    if "result" not in content:
        content["log_tail"] = job_store.log_tail(record, _LOG_LINES)
    headline = f"Job {record.id} ({record.name}) {record.state}"
    accuracy = content.get("result", {}).get("top_1_accuracy")
    if accuracy is not None:
        headline += f": top-1 {accuracy:.2%}"
    content["text"] = _UNFIT_FOR_A_HEADER.sub(" ", headline)
    return content


def _mail_body(content: dict[str, Any]) -> str:
    lines = [content["text"], ""]
    lines += [f"{key}: {content[key]}" for key in ("host", "model_dir", "exit_status", "restarts")]
    lines += [f"{key}: {value}" for key, value in content.get("result", {}).items() if key != "format_version"]
    lines += ["", content.get("verdict", {}).get("advice", ""), content.get("log_tail", "")]
    return "\n".join(lines).encode(errors="backslashreplace").decode()  # A path may not be UTF-8.


def _sender_domain(destination: dict[str, Any]) -> str:
    return destination["from"].rpartition("@")[2]


def _mail_message(destination: dict[str, Any], content: dict[str, Any]) -> email.message.EmailMessage:
    message = email.message.EmailMessage()
    # An encoded word in a job's name would otherwise be decoded into the header.
    message["Subject"] = content["text"].replace("=?", "= ?")
    message["From"] = destination["from"]
    message["To"] = ", ".join(destination["to"])
    message["Date"] = email.utils.formatdate()
    message["Message-ID"] = email.utils.make_msgid(domain=_sender_domain(destination))
    message.set_content(_mail_body(content), cte="quoted-printable")
    if "report_html" in content:
        message.add_attachment(content["report_html"], subtype="html", filename="report.html", cte="base64")
    return message


def _send_mail(destination: dict[str, Any], content: dict[str, Any]) -> None:
    message = _mail_message(destination, content)
    user = destination["user"]
    if user and not os.environ.get(PASSWORD_VARIABLE):
        raise UserError(f"{PASSWORD_VARIABLE} is not set")
    tls = ssl.create_default_context()
    connection_options = {
        "host": destination["host"],
        "port": destination["port"],
        "local_hostname": _sender_domain(destination),  # Google's relay turns away "localhost".
        "timeout": _SEND_TIMEOUT_SECONDS,
    }
    smtp: smtplib.SMTP
    if destination["security"] == "tls":
        smtp = smtplib.SMTP_SSL(context=tls, **connection_options)
    else:
        smtp = smtplib.SMTP(**connection_options)
    with smtp:
        if destination["security"] == "starttls":
            smtp.starttls(context=tls)
        if user:
            smtp.login(user, os.environ[PASSWORD_VARIABLE])
        smtp.send_message(message)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as an empty GET, and count as sent."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def _post(url: str, content: dict[str, Any]) -> None:
    body = json.dumps(content).encode()
    request = urllib.request.Request(url, data=body, headers={"Content-Type": "application/json"})
    handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
    if urllib.parse.urlsplit(url).hostname in _LOOPBACK:
        handlers.append(urllib.request.ProxyHandler({}))  # No proxy.
    opener = urllib.request.build_opener(*handlers)
    opener.open(request, timeout=_SEND_TIMEOUT_SECONDS).close()


def _describe_failure(error: Exception, secrets: list[str]) -> str:
    cause = f"{type(error).__name__}: {error}"
    for secret in secrets:
        if secret:
            cause = cause.replace(secret, "...")
    return f"not sent ({cause[:300]})"


def _send_with_retries(attempt: Callable[[], None], secrets: list[str]) -> str:
    """Returns "sent", or why not, with the secrets blanked out."""
    pauses = list(_RETRY_PAUSES)
    while True:
        try:
            attempt()
            return "sent"
        except Exception as error:  # Whatever it is, the job's own outcome stands.
            if not pauses or isinstance(error, _PERMANENT_ERRORS):
                return _describe_failure(error, secrets)
        time.sleep(pauses.pop(0))


def send(record: JobRecord) -> dict[str, str]:
    """Sends the job's notices, and returns how each went."""
    if not record.notify:
        return {}
    senders: dict[str, Callable[[Any, dict[str, Any]], None]] = {"email": _send_mail, "webhook": _post}
    content = _content(record)
    secrets = [os.environ.get(PASSWORD_VARIABLE, ""), record.notify.get("webhook", "")]
    outcomes = {}
    for kind, destination in record.notify.items():
        attempt = functools.partial(senders[kind], destination, content)
        outcomes[kind] = _send_with_retries(attempt, secrets)
    return outcomes
