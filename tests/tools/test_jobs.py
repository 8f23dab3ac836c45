import contextlib
import email
import email.policy
import http.server
import json
import os
import pty
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import types

import psutil
import pytest
from aiosmtpd import smtp
from aiosmtpd.controller import Controller

from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.tools import cloud
from resnet.tools.cloud_tools import job_runner, job_store, notices
from tests import helpers
from tests.processes import free_ports

SECRET = "correct horse"


def until(condition):
    deadline = time.monotonic() + 150
    while not (found := condition()):
        assert time.monotonic() < deadline, [job_store.log_tail(record, 30) for record in job_store.records()]
        time.sleep(0.05)
    return found


def ended(job_id):
    until(lambda: job_store.load(job_id).state in job_store.ENDED and not job_store.load(job_id).is_alive)
    return job_store.load(job_id)


def states():
    return [job_store.state_of(record) for record in job_store.records()]


def processes():
    found = psutil.process_iter(["environ"])
    return [one for one in found if (one.info["environ"] or {}).get("RESNET_JOBS_DIR") == job_store.root()]


@pytest.fixture(autouse=True)
def jobs_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_JOBS_DIR", str(tmp_path / "jobs"))
    yield tmp_path / "jobs"
    for process in processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def mail(tmp_path, monkeypatch):
    """Starts a real SMTP server that insists on TLS and a password."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv(notices.PASSWORD_VARIABLE, SECRET)

    async def receive(server, session, envelope):
        if session.host_name != envelope.mail_from.rpartition("@")[2]:  # Google's relay turns away "localhost".
            return "421 Try again later, closing connection. (EHLO)"
        messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def check(server, session, envelope, mechanism, data):
        return smtp.AuthResult(success=(data.login, data.password) == (b"me", SECRET.encode()), handled=False)

    def start(security):
        tls = (
            {"ssl_context": context, "auth_require_tls": False}
            if security == "tls"
            else {"tls_context": context, "require_starttls": True}
        )
        server = Controller(
            types.SimpleNamespace(handle_DATA=receive),
            "127.0.0.1",
            free_ports(1)[0],
            authenticator=check,
            auth_required=True,
            server_hostname="localhost",
            **tls,
        )
        server.start()
        stack.callback(server.stop)
        return helpers.flags(
            email="me@example.com", smtp_host="127.0.0.1", smtp_port=server.port, smtp_user="me", smtp_security=security
        ), messages

    messages = []
    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def webhook():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    posts = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posts
        server.shutdown()


@pytest.fixture
def fake_trainer(tmp_path, monkeypatch):
    """In this folder, `-m resnet.resnet_main` finds a script that ends when and how the test says."""
    script = """import os, sys, time
path = sys.argv[-1].partition("=")[2]
print("started", path, os.environ.get("RESNET_SMTP_PASSWORD"))
while not os.path.exists(path): time.sleep(0.02)
sys.exit(int(os.readlink(path + ".status")))"""
    helpers.write(tmp_path / "work/resnet/__init__.py", "")
    helpers.write(tmp_path / "work/resnet/resnet_main.py", script)
    monkeypatch.chdir(tmp_path / "work")

    def end(seed, status):
        os.symlink(str(status), f"{seed}.status")
        helpers.write(tmp_path / "work" / str(seed), "")

    return end


def submit(seed, *more):
    cloud.run(["job", "submit", *more, "--", "--data_dir=demo", "--model_dir=run", f"--seed={seed}"])


def test_a_job_outlives_its_terminal_and_a_kill_and_its_mail_arrives(photos, tmp_path, jobs_dir, mail, webhook):
    (flags, messages), (url, posts), folder = mail("starttls"), webhook, tmp_path / "run"
    values = helpers.TINIEST | {
        "train_steps": 60,
        "save_checkpoints_steps": 2,
        "steps_per_eval": 60,
        "bn_refresh_batches": 0,
    }
    flags += [
        "--name=é\nBcc: x@example.com",
        f"--webhook={url}",
        *helpers.flags(data_dir=photos, model_dir=folder, **values),
    ]
    terminal, inside = pty.openpty()
    command = [
        *("env", "--default-signal=HUP"),  # The tests themselves may run under nohup.
        "setsid",
        "--ctty",
        "sh",
        "-c",
        '"$@"; sleep 100',
        "sh",
        sys.executable,
        helpers.ROOT / "tools/cloud.py",
        "job",
        "submit",
        *flags,
    ]
    with subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside) as shell:
        os.close(inside)
        assert b"Submitted job 1" in os.read(terminal, 1000)
        os.close(terminal)
    assert shell.returncode == -signal.SIGHUP
    until(CheckpointFolder(str(folder)).steps)
    os.kill(job_store.load(1).pid, signal.SIGKILL)
    record = ended(1)
    assert (record.state, record.restarts, record.notices) == ("succeeded", 1, {"email": "sent", "webhook": "sent"})
    assert "resuming step" in job_store.log_tail(record, 100)
    [message], [post], result = messages, posts, helpers.read_json(folder / "eval_results.json")
    assert (message["Subject"], message["Bcc"]) == (
        f"Job 1 (é Bcc: x@example.com) succeeded: top-1 {result['top_1_accuracy']:.2%}",
        None,
    )
    assert (
        next(message.iter_attachments()).get_content().splitlines() == (folder / "report.html").read_text().splitlines()
    )
    assert (post["result"], post["result"]["global_step"]) == (result, 60)
    assert not any(SECRET.encode() in path.read_bytes() for path in jobs_dir.rglob("*") if path.is_file())


def test_a_bad_setting_is_not_tried_again_and_the_mail_has_the_log(photos, tmp_path, mail):
    flags, messages = mail("tls")
    with pytest.raises(UserError, match="Did you mean weight_decay"):
        cloud.run(["job", "submit", "--weight_deacy=1"])
    cloud.run(["job", "submit", *flags, *helpers.flags(mode="eval", model_dir=tmp_path / "empty", data_dir=photos)])
    assert (ended(1).state, ended(1).restarts) == ("failed", 0)
    assert "has no checkpoint to eval" in messages[0].get_content()


def test_jobs_take_turns_restart_a_bounded_number_of_times_and_can_be_cancelled(fake_trainer, capsys, monkeypatch):
    monkeypatch.setenv(notices.PASSWORD_VARIABLE, SECRET)
    for seed in (1, 2, 3, 4):
        submit(seed, "--max_restarts=2")
    until(lambda: states() == ["running", "queued", "queued", "queued"])
    cloud.run(["job", "cancel", "2"])
    fake_trainer(1, 70)
    until(lambda: states() == ["failed", "cancelled", "running", "queued"])
    cloud.run(["job", "cancel", "3"])
    fake_trainer(4, 0)
    ended(4)
    capsys.readouterr()
    cloud.run(["job", "list", "--json"])
    assert [job["state"] for job in json.loads(capsys.readouterr().out)["jobs"]] == [
        "failed",
        "cancelled",
        "cancelled",
        "succeeded",
    ]
    cloud.run(["job", "logs", "1", "--follow"])
    assert capsys.readouterr().out.count("started 1 None\n") == 3


def test_jobs_are_picked_up_after_a_reboot_and_an_orphan_keeps_its_turn(fake_trainer):
    submit(1)
    submit(2)
    until(lambda: states() == ["running", "queued"])
    for action in ("suspend", "kill"):
        for process in processes():
            getattr(process, action)()
    until(lambda: states() == ["interrupted"] * 2)
    cloud.run(["job", "resume"])
    until(lambda: states() == ["running", "queued"])
    psutil.Process(job_store.load(1).pid).parent().kill()
    time.sleep(1)
    assert states() == ["running", "queued"]
    cloud.run(["job", "cancel", "1"])
    fake_trainer(2, 0)
    assert (ended(1).state, ended(2).state) == ("cancelled", "succeeded")


def test_a_version_1_record_opens_and_failed_notices_only_say_so(jobs_dir, mail, webhook, monkeypatch):
    shutil.copytree(helpers.ROOT / "tests/formats/1/jobs", jobs_dir)
    assert states() == ["interrupted"]
    record, (flags, messages) = job_store.load(1), mail("starttls")
    record.notify["email"]["port"], record.notify["webhook"] = int(flags[2].partition("=")[2]), f"{webhook[0]}/broken"
    monkeypatch.setattr(notices, "_RETRY_PAUSES", (0,))
    monkeypatch.setenv(notices.PASSWORD_VARIABLE, "wrong")
    outcomes = notices.send(record)
    assert ("Authentication" in outcomes["email"], "Error 500" in outcomes["webhook"], len(webhook[1])) == (
        True,
        True,
        2,
    )
    monkeypatch.setenv(notices.PASSWORD_VARIABLE, SECRET)
    monkeypatch.delenv("SSL_CERT_FILE")
    assert ("CERTIFICATE_VERIFY_FAILED" in notices.send(record)["email"], messages) == (True, [])


def test_a_notice_is_sent_with_the_accelerators_out_of_reach(jobs_dir, monkeypatch):
    shutil.copytree(helpers.ROOT / "tests/formats/1/jobs", jobs_dir)
    monkeypatch.setattr(os, "environ", dict(os.environ) | {"CUDA_VISIBLE_DEVICES": "0"})

    def reach(*_):
        seen.append((os.environ.get("TPU_LOAD_LIBRARY"), os.environ["CUDA_VISIBLE_DEVICES"]))

    seen = []
    monkeypatch.setattr(job_runner._JobRunner, "_train", lambda *_: reach() or 0)
    monkeypatch.setattr(notices, "send", lambda record: reach() or {})
    job_runner._JobRunner(job_store.load(1), 0, types.SimpleNamespace(signal_number=0)).run()
    assert seen == [(None, "0"), ("0", "")]
