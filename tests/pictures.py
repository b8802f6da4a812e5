"""Image files and message parts, and a loopback site that serves them."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import urllib.parse
import zlib

from scripts.fixtures.record_patches import pattern

IMAGE_MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = """
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('It is too late.') }}{% endif %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
    {%- if part.type == 'text' %}{{ part.text }}
    {%- elif m.role == 'system' %}{{ raise_exception('No pictures here.') }}
    {%- else %}MARKUP
    {%- endif %}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}""".replace(
    "MARKUP", IMAGE_MARKUP
)
"""It drops the think opener of earlier turns, so the next turn resumes only from a well-placed snapshot."""


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PHOTO = pattern("RGB", 48, 32)
PNG = file_of(PHOTO)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def url_part(source):
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else data_url(source)},
    }


def claiming(width, height):
    """A PNG whose header gives this size, and whose data would not fill it."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


class _Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        page, _, query = self.path.partition("?")
        target = {"/to": urllib.parse.unquote(query), "/loop": "/loop"}.get(page)
        self.send_response(302 if target else 404 if page == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        if page == "/cut":
            self.send_header("Content-Length", str(len(PNG) + 1))
        self.end_headers()
        with contextlib.suppress(OSError):  # the client may have had enough
            self.wfile.write(query.encode() if page == "/echo" else PNG)
            while page == "/endless" and not self.server.ended.wait(0.01):
                self.wfile.write(b" " * int(query))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def site():
    """Has its `domain`, its `url` and the paths that it was `asked` for. Most of them give `PNG`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Pages) as server:
        server.domain = f"127.0.0.1:{server.server_port}"
        server.url, server.asked, server.ended = f"http://{server.domain}", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
