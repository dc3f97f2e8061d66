"""Hub datasets, against a mock hub on the loopback address."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from conftest import make_tiny_config
from huggingface_hub import constants, hf_api
from test_data import list_documents, make_documents, to_arrow, to_json_lines

import data
import train
from config import UserError
from data import hub, loading, sources


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = unquote(self.path).partition("/resolve/")[2].partition("/")[2]
        status = server.get_status(name)
        if name:
            body = server.files[name]
        else:
            siblings = [
                dict(rfilename=k, size=len(x), blobId=hashlib.sha1(x).hexdigest()) for k, x in server.files.items()
            ]
            body = json.dumps(dict(id="a/b", sha=server.revision, siblings=siblings, cardData=server.card)).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", server.revision)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
            server.downloads.update([name] if name and status == 200 else [])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {f"data/train-{i:03}.parquet": to_arrow(texts=make_documents(100 * i, 100)) for i in range(40)}
    server.files["data/test-000.parquet"] = to_arrow(texts=make_documents(9000, 100))
    server.revision, server.card, server.downloads, server.get_status = "a" * 40, {}, Counter(), lambda name: 200
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)  # whatever the environment
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(loading.MIN_GROUP_SIZES, "hub", (1, 1))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(hub, "get_listing", hub.get_listing.__wrapped__)  # each call is like a new process
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def load_corpus(steps, name="hf:a/b", **settings):
    return data.load_corpus(make_tiny_config(data=name, steps=steps, **settings))


def test_tenth_of_the_data_samples_the_shards_at_random(server):
    shard_indices = {int(x[1:6]) // 100 for x in list_documents(load_corpus(90).train)}
    assert len(shard_indices) == len(server.downloads) == 4 and max(shard_indices) - min(shard_indices) > 10
    assert len(list_documents(load_corpus(10**4).train)) == pytest.approx(3800, rel=0.02)
    assert "data/test-000.parquet" not in server.downloads and set(server.downloads.values()) == {1}


def test_temporary_errors_are_retried(server):
    statuses = iter([429, 200, 200, 200, *[502] * 12, 200, 429, 429])
    server.get_status = lambda name: next(statuses, 200)
    load_corpus(90)
    assert list(server.downloads.values()) == [1] * 4 and next(statuses, None) is None


def test_outage_keeps_every_finished_file(server, tmp_path):
    server.get_status = lambda name: 502 if len(server.downloads) == 18 else 200
    with pytest.raises(UserError, match="cannot load a/b/data/train-"):
        load_corpus(10**4)
    server.get_status = lambda name: 200
    load_corpus(10**4)
    assert list(server.downloads.values()) == [1] * 40 and not list(tmp_path.rglob("*.parquet"))


def test_shorter_run_new_revision_or_unavailable_hub_downloads_nothing(server):
    expected_hash = load_corpus(90).hash
    server.revision = "b" * 40
    assert load_corpus(9).hash == load_corpus(90).hash == expected_hash
    server.get_status = lambda name: 503
    assert load_corpus(90).hash == expected_hash and server.downloads.total() == 4


def test_stored_run_keeps_its_files_after_a_revision(server, tmp_path):
    config = make_tiny_config(data="hf:a/b", out=tmp_path / "run")
    result = train.train(config, quiet=True)
    server.files = {name: to_arrow(texts=make_documents(7000, 100)) for name in server.files}
    assert train.train(config, quiet=True) == result
    assert load_corpus(12).hash != json.loads((tmp_path / "run" / "config.json").read_text())["data_hash"]


def test_prepare_reads_what_the_run_needs_and_trains_nothing(server, tmp_path, capsys):
    flags = f"--data hf:a/b --steps 90 --batch-size 6 --seq-len 32 --device cuda --prepare --out {tmp_path}/run"
    train.main(train.parser.parse_flags(flags.split()))
    assert "training tokens are ready" in capsys.readouterr().out and not (tmp_path / "run").exists()
    server.get_status = lambda name: 503
    load_corpus(90)


@pytest.mark.parametrize("status", [401, 404, 429])
def test_http_error_reports_its_status(server, status):
    server.get_status = lambda name: status
    with pytest.raises(UserError, match=f"Salesforce/wikitext.*{status}"):
        load_corpus(9, "wikitext2", tokenizer="bytes")


@pytest.mark.parametrize("name", sources.HUB)
def test_named_dataset_uses_its_subset_and_splits(server, name):
    dataset = sources.HUB[name]
    texts = {"train": make_documents(0, 300), "validation": make_documents(300, 50), "other": make_documents(400, 99)}
    server.files = {f"x/{split}-0.jsonl": to_json_lines(rows).encode() for split, rows in texts.items()}
    data_files = [dict(split=split, path=f"x/{split}-*") for split in ("train", "validation")]
    subsets = [dict(config_name="other", data_files="x/other-*"), dict(config_name=dataset.name, data_files=data_files)]
    server.card = {"configs": subsets}
    corpus = load_corpus(9, name, tokenizer="bytes")
    assert "x/other-0.jsonl" not in server.downloads
    if dataset.validation:  # its rows are the lines of one document
        assert [bytes(x).decode() for x in (corpus.train, corpus.val)] == [
            "".join(texts[x]) + "\0" for x in ("train", "validation")
        ]
    else:
        assert sorted(list_documents(corpus.train) + list_documents(corpus.val)) == texts["train"]
    with pytest.raises(UserError, match=f"choose a subset .* from other, {dataset.name}"):
        load_corpus(9)


def test_subset_without_a_list_of_files_excludes_its_test_split(server):
    server.card = {"configs": [{"config_name": "default", "data_dir": "data"}]}
    load_corpus(10**4)
    assert len(server.downloads) == 40 and "data/test-000.parquet" not in server.downloads
