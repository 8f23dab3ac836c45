"""Cloud Storage on loopback, for TensorFlow's real client: a proxy that ends TLS itself and forwards nothing."""

import http.server
import itertools
import json
import re
import ssl
import subprocess
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = 3  # Far fewer than asked for, as the real service may return, so that every listing is paged.


class FakeGcs(http.server.ThreadingHTTPServer):
    """`objects` maps "bucket/name" to bytes. `fault(method, name)` may return a status to answer with instead."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations, self.uploads, self.sessions = {}, {}, [], {}
        self.fault, self.counter = lambda method, name: None, itertools.count(1)
        certificate, key = folder / "certificate.pem", folder / "key.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=fake"
        names = "subjectAltName=DNS:www.googleapis.com,DNS:storage.googleapis.com"
        subprocess.run(
            [*command.split(), "-addext", names, "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate, key)
        proxy = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"https_proxy": proxy, "HTTPS_PROXY": proxy, "no_proxy": "localhost,127.0.0.1"}
        self.environment |= {"CURL_CA_BUNDLE": str(certificate), "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def put(self, name, data):
        self.objects[name], self.generations[name] = data, next(self.counter)

    def put_folder(self, prefix, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def under(self, prefix):
        return {name.removeprefix(prefix): data for name, data in self.objects.items() if name.startswith(prefix)}

    def handle_error(self, request, address):
        """Clients drop their connections without a goodbye."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as secure:
            Handler(secure, self.client_address, self.server)
        self.close_connection = True

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def listing(self, bucket, query):
        prefix, entries = query.get("prefix", ""), set()
        for name in self.server.under(f"{bucket}/{prefix}"):
            head, slash, _ = name.partition("/") if "delimiter" in query else (name, "", "")
            entries.add((prefix + head + slash, bool(slash)))
        page = sorted(entry for entry in entries if entry[0] > query.get("pageToken", "").replace("~", "/"))
        size = min(PAGE, int(query.get("maxResults", PAGE)))
        answer = {
            "items": [{"name": name} for name, is_folder in page[:size] if not is_folder],
            "prefixes": [name for name, is_folder in page[:size] if is_folder],
        }
        return answer | ({"nextPageToken": page[size - 1][0].replace("/", "~")} if len(page) > size else {})

    def route(self):
        server, url = self.server, urlsplit(self.path)
        query, body = dict(parse_qsl(url.query)), self.body()
        api = re.fullmatch(
            r"(/upload)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]*))?(?:/rewriteTo/b/([^/]+)/o/(.*))?", url.path
        )
        if url.path.startswith("/session/"):
            name = server.sessions[url.path]
        elif api:
            name = f"{api[2]}/{unquote(api[4]) if api[4] else query.get('name', '')}"
        else:
            name = unquote(url.path[1:])
        if status := server.fault(self.command, name):
            return self.reply(status, {"error": {"code": status}})
        if self.command == "PUT":
            if self.headers.get("Content-Range", "").startswith("bytes */") and not self.headers[
                "Content-Range"
            ].endswith("/0"):
                return self.reply(308)  # Asked how much arrived: nothing.
            server.put(name, body)
            server.uploads.append(name)
            return self.reply(200, {})
        if api and api[1]:
            server.sessions[session := f"/session/{next(server.counter)}"] = name
            return self.reply(200, Location=f"https://www.googleapis.com{session}")
        if api and not api[4]:
            return self.reply(200, self.listing(api[2], query) if api[3] else {"name": api[2], "location": "US"})
        if name not in server.objects:
            return self.reply(404, {})
        data = server.objects[name]
        if self.command == "DELETE":
            del server.objects[name]
            return self.reply(204)
        if api and api[5]:
            server.put(f"{api[5]}/{unquote(api[6])}", data)
            return self.reply(200, {"done": True})
        if api:
            stat = {"size": str(len(data)), "generation": str(server.generations[name])}
            return self.reply(200, stat | {"updated": "2024-01-01T00:00:00.000Z"})
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        return self.reply(206, data[first : last + 1]) if first < len(data) else self.reply(416)

    do_GET = do_POST = do_PUT = do_DELETE = route  # noqa: N815
