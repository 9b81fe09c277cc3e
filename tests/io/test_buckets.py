"""Logs behind URLs. The bucket is moto's S3 server on 127.0.0.1, with test keys."""

import json
import logging
import os
import random
import socket
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs

import fsspec
import polars as pl
import pytest
from logs import RUNS, SAMPLES, rlgroup, table, write
from polars.testing import assert_frame_equal

import rlgroup_frames as rf
from rlgroup_frames._ingest import chunks
from rlgroup_frames._io import urls
from rlgroup_frames._io.files import File, open_file

KEY, SECRET = "AKIAINTHEURL", "hunter2/s3cr3t"
RUN = "s3://logs/exp"


@pytest.fixture(scope="module")
def server():
    """`requests` lists what it is asked, and `trouble` may answer in its place."""
    s3fs = pytest.importorskip("s3fs", reason="s3fs is not installed: run `make test-buckets`")
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, state = create_backend_app("s3"), SimpleNamespace(requests=[], trouble=None)

    def serve(environ, respond):
        request = SimpleNamespace(
            method=environ["REQUEST_METHOD"],
            path=environ["PATH_INFO"],
            prefix=parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0],
            signed=environ.get("HTTP_AUTHORIZATION", "") + environ["QUERY_STRING"],
            range=environ.get("HTTP_RANGE", ""),
        )
        state.requests.append(request)
        answer = state.trouble and state.trouble(request)
        if answer == "deny":
            body = b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>"
            respond("403 Forbidden", [("Content-Length", str(len(body)))])
            return [] if request.method == "HEAD" else [body]
        if answer == "drop":
            respond("200 OK", [("Content-Length", "5000")])
            return half_an_answer(environ["werkzeug.socket"])
        return app(environ, respond)

    def half_an_answer(connection):
        yield b'{"reward": 1'
        connection.shutdown(socket.SHUT_RDWR)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    running = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    state.url = f"http://127.0.0.1:{running.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": state.url,
            "AWS_ACCESS_KEY_ID": "AKIAFORTESTS",
            "AWS_SECRET_ACCESS_KEY": "secret-for-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        yield state
    running.shutdown()
    running.server_close()


@pytest.fixture
def bucket(server):
    from moto.s3.models import s3_backends

    backend = s3_backends["123456789012"]["aws"]
    backend.create_bucket("logs", "us-east-1")
    server.put = lambda key, content: backend.put_object("logs", key, content)
    server.delete = lambda key: backend.delete_object("logs", key)
    server.trouble = None
    server.requests.clear()
    yield server
    for key in list(backend.get_bucket("logs").keys):
        server.delete(key)
    backend.delete_bucket("logs")
    urls.SECRETS.logins.clear()
    urls.SECRETS.queries.clear()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def put_step(bucket, step, run="exp", **fields):
    bucket.put(f"{run}/step_{step}.jsonl", lines(row | {"step": step} for row in table(**fields)))


def upload(bucket, folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        bucket.put(path.relative_to(folder.parent).as_posix(), path.read_bytes())
    return f"s3://logs/{folder.name}"


def n_rollouts(source, **options):
    return len(rf.read(source, **options).rollouts.collect())


def assert_same_tables(local, remote, folder, names):
    for name in names:
        ours, theirs = (getattr(run, name).lazy().collect() for run in (local, remote))
        moved = pl.col(pl.String).str.replace_all(str(folder.parent), "s3://logs", literal=True)
        assert_frame_equal(ours.with_columns(moved), theirs)


def test_an_audit_equals_the_local_one_and_the_next_fetches_only_the_new_object(bucket, tmp_path):
    folder = tmp_path / "exp"
    for step in (1, 2, 3):
        write(folder / f"step_{step}.jsonl", [row | {"step": step} for row in table()])
    write(folder / "step_3.jsonl", ['{"step": 3, "prompt": "p", "reward": NaN}\n', "{oh\n"], "a")
    write(folder / "metrics.jsonl", [{"step": n, "actor/entropy": 1 / n} for n in (1, 2, 3)])
    write(folder / "notes.json", [{"seed": 1}])
    local = rf.audit(folder, out="local", report=False)
    remote = rf.audit(upload(bucket, folder), out="remote", report=False)
    assert "non-finite-reward" in remote.findings["name"]
    assert remote.findings["message"].to_list() == local.findings["message"].to_list()
    tables = ["rollouts", "rejects", "groups", "steps", "metrics"]
    assert_same_tables(rf.read("local"), rf.read("remote"), folder, tables)
    assert len(rf.read("remote").metrics.collect()) == 3

    put_step(bucket, 4)
    bucket.requests.clear()
    rf.audit(RUN, out="remote", report=False)
    fetched = {request.path for request in bucket.requests if request.range}
    assert fetched == {"/logs/exp/step_4.jsonl"}
    assert n_rollouts("remote") == 4 * 16 + 1


@pytest.mark.parametrize(
    "folder", [SAMPLES, SAMPLES.with_name("more-samples")], ids=lambda folder: folder.name
)
def test_every_format_reads_as_from_a_disk(bucket, folder):
    local, remote = rf.read(folder), rf.read(upload(bucket, folder))
    assert_same_tables(local, remote, folder, ["rollouts", "rejects", "metrics"])


def test_a_summary_is_fetched_only_when_it_changes(bucket):
    def audited():
        bucket.requests.clear()
        rf.audit(url, out="store", report=False, select=["non-finite-reward"])
        return {request.path for request in bucket.requests if request.range}

    url = upload(bucket, RUNS / "trl-shaped")
    summary = max((RUNS / "trl-shaped").rglob("trainer_state.json"))
    key = summary.relative_to(RUNS).as_posix()
    assert f"/logs/{key}" in audited()
    assert audited() == set()
    bucket.put(key, summary.read_bytes() + b"\n")
    assert audited() == {f"/logs/{key}"}


def test_any_range_of_an_object_reads_as_from_memory(bucket, monkeypatch):
    monkeypatch.setattr("rlgroup_frames._io.remote._LEAST_BYTES", 4096)
    chance = random.Random(0)
    bucket.put("exp/blob", content := chance.randbytes(200_000))
    with open_file(f"{RUN}/blob") as file:
        assert file.read() == content
        assert sum(bool(request.range) for request in bucket.requests) <= 4
        for _ in range(10):
            start, size = chance.randrange(210_000), chance.randrange(30_000)
            file.seek(start)
            assert file.read(size) == content[start : start + size]
        file.seek(-3, os.SEEK_END)
        assert file.read() == content[-3:]


def test_another_driver_and_a_deleted_log():
    system = fsspec.filesystem("memory")
    for step in (1, 2):
        system.pipe(f"/exp/step_{step}.jsonl", lines(row | {"step": step} for row in table()))
    rf.audit("memory://exp", out="store", report=False, select=["non-finite-reward"])
    system.rm("/exp/step_1.jsonl")
    rf.audit("memory://exp", out="store", report=False, select=["non-finite-reward"])
    assert (n_rollouts("store"), n_rollouts("memory://exp/*.jsonl")) == (32, 16)
    system.rm("/exp", recursive=True)


def test_globs_and_folders_leave_out_stores_and_hidden_names(bucket):
    for run in ("a", "b/deep", ".trash", "audit"):
        put_step(bucket, 1, f"exp/{run}", model=run)
    put_step(bucket, 2, "exp/a")
    bucket.put("exp/a/", b"")  # how a console marks a folder
    bucket.put("exp/audit/manifest.json", b"{}")
    bucket.put("exp/audit/_store/lock", b"")
    for ending, files in {"/": 3, "/*/step_?.jsonl": 2, "/**/step_1.jsonl": 2, "/b*": 1}.items():
        assert n_rollouts(RUN + ending) == 16 * files, ending
    with pytest.raises(rf.RlgroupError, match="is a store"):
        rf.read(f"{RUN}/audit")


def test_keys_with_an_empty_folder_name_are_not_lost_in_silence(bucket):
    put_step(bucket, 1)
    put_step(bucket, 2, "exp/")
    with pytest.raises(rf.RlgroupError, match="keys with //"):
        rf.read(RUN)


def test_a_log_past_the_first_thousand_keys_is_found(bucket):
    for n in range(1001):
        bucket.put(f"exp/picture_{n}.png", b"")
    put_step(bucket, 1)
    assert n_rollouts(f"{RUN}/*.jsonl") == 16


def test_watch_sees_a_new_object(bucket, monkeypatch):
    def between_looks(_):
        assert not pauses, "the second look missed it"
        pauses.append(1)
        put_step(bucket, 2, reward=float("nan"))

    pauses = []
    put_step(bucket, 1)
    clock = SimpleNamespace(time=time.time, sleep=between_looks)
    monkeypatch.setattr("rlgroup_frames._api.watch.time", clock)
    alerts = rf.watch(RUN, out="store", report=False, select=["non-finite-reward"])
    with closing(alerts):
        assert next(alerts)["check"] == "non-finite-reward"


def test_compare_and_rescore_take_urls(bucket):
    bucket.put("exp/log.jsonl", lines(table(prompt="p", reward=0.25)))
    bucket.put("exp/log_2.jsonl", lines(table(prompt="p", reward=1.0, step=2)))
    assert (
        rf.compare(f"s3://{KEY}:{SECRET}@logs/exp@1", f"{RUN}@2").summary["difference"][0] == 0.75
    )
    rescored = rf.rescore(RUN, lambda response, reference: 0.5, workers=1)
    assert rescored.rollouts.collect()["reward"].to_list() == [0.5] * 32


@pytest.mark.parametrize("before", ["HEAD", "GET"])
def test_an_object_that_is_replaced_while_it_is_read(bucket, before):
    def replace_after_detection(request):
        if request.method == before and any(asked.range for asked in bucket.requests[:-1]):
            bucket.trouble = None
            put_step(bucket, 1, groups=5)

    put_step(bucket, 1)
    bucket.trouble = replace_after_detection
    with pytest.raises(rf.RlgroupError, match=r"step_1\.jsonl was replaced"):
        rf.read(RUN)
    assert n_rollouts(RUN) == 20


def test_trouble_is_an_error_that_leaves_the_store_alone(bucket):
    put_step(bucket, 1)
    put_step(bucket, 1, "exp/inner", groups=5)
    rf.audit(RUN, out="store", report=False, select=["non-finite-reward"])
    manifest = Path("store/manifest.json").read_bytes()
    put_step(bucket, 2)
    for trouble, said in [
        (lambda request: "deny", "access is denied"),
        (lambda request: request.prefix == "exp/inner/" and "deny", "inner cannot be listed"),
        (lambda request: request.prefix == "exp/inner/" and "drop", "inner cannot be reached"),
        (lambda request: request.range and "drop", "step_2.jsonl cannot be reached"),
    ]:
        bucket.trouble = trouble
        result = rlgroup("audit", RUN, "--out", "store")
        assert (result.status, said in result.err) == (2, True), result.err
        assert Path("store/manifest.json").read_bytes() == manifest


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["s3://absent/exp"], "s3://absent/exp does not exist"),
        ([f"s3://{KEY}:{SECRET}@logs/absent"], "s3://logs/absent does not exist"),
        (["s3://logs/*.csv"], "matches no file"),
        ([f"{RUN}?X-Amz-Signature={SECRET}"], "only an https:// URL"),
        ([f"nosuch://{KEY}:{SECRET}@host/exp"], "no driver for nosuch://"),
        ([f"simplecache::s3://{KEY}:{SECRET}@logs/exp"], "chain of URLs"),
        ([RUN, "--out", f"s3://{KEY}:{SECRET}@logs/audit"], "Give a local path"),
        ([RUN, "--junit", "s3://logs/junit.xml"], "Give a local path"),
    ],
)
def test_mistakes_are_named_without_credentials(bucket, arguments, said):
    result = rlgroup("audit", *arguments)
    assert (result.status, said in result.err) == (2, True), result.err
    assert KEY not in result.err and "hunter2" not in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, extra):
    def not_installed(_):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", not_installed)
    with pytest.raises(rf.RlgroupError, match=rf"rlgroup-frames\[{extra}\]"):
        rf.read(f"{scheme}://logs/exp")


def test_credentials_reach_the_workers_and_nothing_that_is_kept(bucket, monkeypatch):
    import botocore.session

    bucket.put("exp/log.jsonl", lines(table(steps=4)))
    put_step(bucket, 1, "signed")
    client = botocore.session.get_session().create_client(
        "s3", aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    signed = client.generate_presigned_url(
        "get_object", {"Bucket": "logs", "Key": "signed/step_1.jsonl"}
    )
    monkeypatch.setattr(chunks, "LEAST_BYTES", 500)
    bucket.trouble = lambda request: KEY not in request.signed and "deny"
    command = ["audit", f"s3://{KEY}:{SECRET}@logs/exp", signed, "--out", "store", "--json"]
    result = rlgroup(*command, "--workers", "2", "--junit", "store/junit.xml")
    assert result.status < 2, result.err
    assert n_rollouts("store") == 5 * 16
    kept = (result.out + result.err).encode()
    for path in filter(Path.is_file, Path("store").rglob("*")):
        content = path.read_bytes()
        is_table = content.startswith(b"PAR1")
        kept += pl.read_parquet(content).write_json().encode() if is_table else content
    assert b"s3://logs/exp/log.jsonl" in kept
    for secret in (KEY, "hunter2", "Signature"):
        assert secret.encode() not in kept


def test_a_file_url_is_a_path(tmp_path):
    assert n_rollouts(f"file://{write(tmp_path / 'log.jsonl', table())}") == 16


def test_a_google_object_is_stamped_by_its_generation():
    details = {"size": 5, "generation": "17", "updated": "1970-01-01T00:01:00.000Z"}
    assert File.of_object("gs://b/a", details) == File("gs://b/a", 5, "17:5", "", 60.0)
