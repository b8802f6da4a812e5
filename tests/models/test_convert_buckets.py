"""Converts into, and loads from, S3 and GCS servers of our own on loopback.

TensorStore may read its endpoints and keys only once, so the client is a process that starts with them.
"""

import logging
import os
import subprocess
import sys
import urllib.request

import pytest

pytestmark = pytest.mark.slow


def list_range(request, response, storage):
    """The emulator's own listing ignores `startOffset` and `endOffset`, which Google's honours."""
    (start,), (end,) = request.query.get("startOffset", [""]), request.query.get("endOffset", ["~"])
    files, _ = storage.get_file_list(request.params["bucket_name"], None, None, None)
    response.json({"items": [file for file in files if start <= file["name"] < end]})


def get_range(request, response, storage):
    """Nor does it know a range that counts from a file's end, or say which generation of a file it sends."""
    from gcp_storage_emulator.handlers import objects

    header, file = request.get_header, (request.params["bucket_name"], request.params["object_id"])
    if (wanted := header("range", None) or "").startswith("bytes=-"):
        size = len(storage.get_file(*file))
        span = f"bytes={size - int(wanted.removeprefix('bytes=-'))}-{size - 1}"
        request.get_header = lambda name, *default: span if name == "range" else header(name, *default)
    objects.get(request, response, storage)
    if response.status < 300:
        response["x-goog-generation"] = str(storage.get_file_obj(*file)["generation"])


@pytest.fixture
def environment(caplog, monkeypatch):
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import HANDLERS, create_server
    from moto.server import ThreadedMotoServer

    for _, methods in HANDLERS:
        if mended := {objects.ls: list_range, objects.get: get_range}.get(methods.get("GET")):
            monkeypatch.setitem(methods, "GET", mended)
    caplog.set_level(logging.CRITICAL, "werkzeug")
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    s3_url = f"http://127.0.0.1:{s3.get_host_and_port()[1]}"
    urllib.request.urlopen(urllib.request.Request(f"{s3_url}/models", method="PUT")).close()
    with create_server("127.0.0.1", 0, in_memory=True, default_bucket="models") as gcs:
        gcs_host = f"127.0.0.1:{gcs._api._httpd.server_port}"
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "GOOGLE_", "TENSORSTORE_"))}
        yield clean | {
            "AWS_ENDPOINT_URL": s3_url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{gcs_host}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "GCE_METADATA_ROOT": gcs_host,
        }
    s3.stop()


def test_a_bucket_is_written_and_loaded_as_a_folder_is(environment):
    client = "from tests.models.test_convert_buckets import use_both_buckets; use_both_buckets()"
    done = subprocess.run([sys.executable, "-c", client], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def use_both_buckets():
    from hybridserve import LLM
    from hybridserve.models.checkpoint.converted import CheckpointStore
    from hybridserve.tools.convert import convert
    from tests.models import test_convert as local

    s3, gcs = "s3://models/team/llama", "gs://models/team/llama/"
    for source, url in (local.LLAMA, s3), (s3, gcs):
        with pytest.raises(ValueError, match="not a checkpoint from `hybridserve convert`"):
            LLM(url)
        CheckpointStore(url.rstrip("/") + "-neighbour").write("notes", b"mine")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            local.before_writing(patch, 5, local.interrupt)
            convert(local.LLAMA, url, "int8")
        with pytest.raises(ValueError, match=local.INTERRUPTED):
            LLM(url)
        convert(source, url)
        assert not any("scale" in name for name in CheckpointStore(url).names())
        for taken in url, url.rstrip("/") + "-neighbour":
            with pytest.raises(ValueError, match="never overwritten"):
                convert(local.LLAMA, taken)

    options = {"tensor_parallel_size": 2, "speculative_config": {"method": "draft_model", "model": s3}}
    model, expected = local.loaded(gcs, **options), local.loaded(local.LLAMA, tensor_parallel_size=2)
    local.assert_same_weights(model.target, expected)
    local.assert_same_weights(model.drafter, expected)
    for url in s3, gcs:
        CheckpointStore(url).delete(local.CHUNKS)
        with pytest.raises(ValueError, match=f"{url.rstrip('/')}/{local.CHUNKS} is missing"):
            LLM(url)
    with pytest.raises(ValueError, match="bucket does not exist"):
        convert(local.LLAMA, "s3://absent/llama")
