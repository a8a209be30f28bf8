"""How processes find each other. JAX's own call is replaced, so nothing here opens a socket."""

from unittest import mock

import jax
import pytest
from jax._src.clusters import cloud_tpu_cluster as tpu

from sieve_jax import Predictor, Run, UserError, load_config
from sieve_jax.cli.startup import _join


@pytest.fixture
def joined(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(tpu, "get_metadata", mock.Mock(side_effect=AssertionError))
    return initialize


@pytest.mark.parametrize(
    ("hosts", "joins"), [("a:b:10.0.0.1,c:d:10.0.0.2", 1), ("a:b:10.0.0.1", 0)]
)
def test_the_hosts_of_a_tpu_vm_pod_join(joined, monkeypatch, hosts, joins):
    known = {"agent-worker-number": "0", "worker-network-endpoints": hosts}
    monkeypatch.setattr(tpu, "running_in_cloud_tpu_vm", True)
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(tpu, "get_metadata", lambda key: (known.get(key, ""), 200))
    _join(None, None, None)
    assert joined.call_count == joins


def test_an_ordinary_machine_asks_no_metadata_server(joined):
    _join(None, None, None)
    assert not joined.called


@pytest.mark.parametrize(
    ("named", "bound"),
    [
        ("127.0.0.1:9", "127.0.0.1:9"),
        ("[::1]:9", "[::1]:9"),
        ("node1:9", None),
        ("10.0.0.1:9", None),
    ],
)
def test_the_coordinator_keeps_to_loopback_only_if_that_was_named(joined, named, bound):
    _join(named, 2, 0)
    assert joined.call_args.kwargs["coordinator_bind_address"] == bound


def test_a_bucket_is_refused_and_never_becomes_a_folder(sieve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for flag in ("workdir", "evidence", "data_dir"):
        assert "is a URL" in sieve("grpo", "--config=demo", f"--{flag}=gs://bucket/a", status=2)
    for use in (lambda at: Run(load_config("demo"), at), lambda at: Predictor(workdir=at)):
        with pytest.raises(UserError, match="is a URL"):
            use("s3://bucket/run")
    assert not list(tmp_path.iterdir())
