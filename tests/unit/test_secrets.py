"""No spelling of a key or token is stored or pushed."""

import pytest

from prefixstore.common.arguments import without_secrets
from prefixstore.store.bundles import bundle
from prefixstore.store.bundles.remote import Remote
from prefixstore.store.records import SETTINGS_KEY, Settings, seal
from prefixstore.store.store import Store
from stores import put

SPELLINGS = [
    ["--api-key", "HUSH", "HUSH2"],
    ["--api-k", "HUSH"],
    ["--api_ke=HUSH"],
    ["--api-key", "-HUSH"],
    ["--api-key HUSH"],
    ["--api-key\tHUSH"],
    ["--seed 1 --hf-token HUSH"],
    ["--hf-tok", "HUSH"],
    ["--hf_t=HUSH"],
    ["--HF-TOKEN", "HUSH"],
    ["--api-key+", "HUSH,HUSH2"],
    ["--model-loader-extra-config", '{"s3_secret_access_key": "HUSH"}'],
    ["--model-loader-extra-config.s3_secret_access_key", "HUSH"],
    ["--otlp-traces-endpoint", "https://user:HUSH@127.0.0.1/traces"],
]
HARMLESS = [
    *("--api-server-count", "2", "--hf-config-path", "/secret/api-key", "--tokenizer", "t"),
    *("--hf-overrides", '{"pad_token": "password"}', "-tp", "2", "--seed", "-1"),
]


@pytest.mark.parametrize("secret", SPELLINGS, ids=" ".join)
def test_each_spelling_goes_and_nothing_else_does(secret):
    assert without_secrets([*HARMLESS, *secret, *HARMLESS]) == (*HARMLESS, *HARMLESS)
    assert without_secrets(secret) == ()


def holds_secret(folder):
    return any(b"HUSH" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_store_that_holds_one_never_pushes_it_and_gc_erases_it(store, tmp_path, cli):
    put(store, "p", "text")
    with store.write() as txn:  # as an older store may have it
        txn.put_raw(SETTINGS_KEY, seal(SETTINGS_KEY, Settings("m", ("--api-k", "HUSH", "--x"))))
    assert cli("push", tmp_path / "bundle", "--store", store.path).code == 0
    assert not holds_secret(tmp_path / "bundle")
    assert holds_secret(store.path)
    assert "now erased" in cli("gc", "--store", store.path).err
    assert not holds_secret(store.path)
    assert store.settings() == Settings("m", ("--x",))


def test_one_in_a_bundle_is_neither_pulled_nor_carried_into_the_next_version(store, tmp_path, cli):
    remote = Remote(str(tmp_path / "bundle"), create=True)
    version = bundle.Version(1, 0, Settings("m", ("--hf-tok", "HUSH")), ())
    remote.put(bundle.version_name(1), bundle.encode_version(1, version))
    replica = Store(tmp_path / "replica")
    assert cli("pull", remote.url, "--trust-settings", "--store", replica.path).code == 0
    assert not holds_secret(replica.path)
    put(store, "p", "text")
    assert "Revoke it" in cli("push", remote.url, "--store", store.path).err
    assert remote.version(2).settings == Settings("m")
