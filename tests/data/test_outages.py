"""Reading from a hub, on the loopback interface, that fails and changes meanwhile."""

import io
import itertools
import shutil
import socket
import time
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freetf.errors import UserError
from tests.data.mock_hub import NAME, MockHub


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


def repository(texts):
    files = {f"data/train-{n:05d}-of-00003.parquet": parquet(texts[n * 60 : n * 60 + 60]) for n in range(3)}
    return files | {"data/test-00000-of-00001.parquet": parquet(texts[180:]), "README.md": b"A corpus."}


def only_the_mock(look_up, server, host, port, *rest, **options):
    if (host, port) != server.server_address:
        pytest.fail(f"a request was about to go to {host}")
    return look_up(host, port, *rest, **options)


@pytest.fixture
def hub(monkeypatch, tmp_path, texts):
    from huggingface_hub import HfApi, constants, hf_api

    with MockHub() as server:
        server.first = server.commit(repository(texts))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.setattr("freetf.data.documents.own_cores", lambda: 1)  # A helper would not be patched.
        monkeypatch.setattr(hf_api.api, "endpoint", HfApi(server.url).endpoint)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_the_mock, socket.getaddrinfo, server))
        for module, values in {
            constants: {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub")},
            datasets.config: {"HF_ENDPOINT": server.url, "HF_DATASETS_CACHE": tmp_path / "datasets"},
        }.items():
            for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
                monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # which another host serves
        yield server
        server.shutdown()


@pytest.fixture
def fetch(load):
    return lambda split="all", **keys: load(None, split, source="hf", hub_name=NAME, **keys)


@pytest.mark.parametrize("part", ["/api/datasets", "/tree/", "train-00001"])
def test_an_outage_is_waited_out(hub, fetch, texts, caplog, part):
    failures = itertools.count()
    hub.fails = lambda path: 503 if part in path and next(failures) < 30 else None
    assert list(fetch().validation_text()) == texts[:180]
    assert "HTTP 503" in caplog.text


def test_a_long_outage_loses_no_finished_file_and_the_revision_stays(
    hub, fetch, texts, tmp_path, monkeypatch
):
    monkeypatch.setattr("freetf.hub.MAX_ATTEMPTS", 3)
    hub.fails = lambda path: 503 if "train-00002" in path else None
    with pytest.raises(UserError, match=r"HTTP 503.*same command again"):
        fetch()
    newer = hub.commit(repository([text.upper() for text in texts]))
    hub.fails = lambda path: 503 if "train-00001" in path else None
    corpus = fetch()
    assert list(corpus.validation_text()) == texts[:180] and hub.first in corpus.describe()
    hub.fails, hub.requests = lambda path: None, []
    assert fetch().fingerprint == corpus.fingerprint and not hub.requests
    shutil.rmtree(tmp_path / "cache/v2/text")
    assert list(fetch().validation_text()) == texts[:180]
    assert next(fetch(hub_revision=newer).validation_text()) == texts[0].upper()


def test_a_wrong_name_is_not_waited_for(hub, load, caplog):
    with pytest.raises(UserError, match=r"data\.hub_name"):
        load(source="hf", hub_name="mock/other")
    assert "Trying again" not in caplog.text


def test_being_offline_is_no_outage(hub, fetch, monkeypatch, caplog):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # as HF_DATASETS_OFFLINE=1 sets it
    with pytest.raises(UserError, match="HF_DATASETS_OFFLINE"):
        fetch()
    assert "Trying again" not in caplog.text and not hub.requests


def test_a_split_of_the_hub_is_the_validation_source(hub, fetch, texts):
    corpus = fetch("val", val_split="test")
    assert list(corpus.validation_text()) == texts[180:]
    assert corpus.train_tokens == sum(len(text.encode()) + 1 for text in texts[:180])
    with pytest.raises(UserError, match=r"data\.val_split"):
        fetch("val", val_split="dev")
