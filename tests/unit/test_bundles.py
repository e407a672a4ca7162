"""push and pull, through a folder and through a real S3 server."""

import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from subprocess import DEVNULL, Popen

import obstore
import pytest
from msgspec.structs import replace

from commands import command
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.bundles import bundle
from prefixstore.store.bundles.pull import pull
from prefixstore.store.bundles.push import push
from prefixstore.store.bundles.remote import Remote
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from s3 import credentials, seaweed
from stores import contents, engine, made_up, put, texts

BIG = engine(size=2_500_000, ranks=2)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return str(tmp_path / "a bundle")
    for name, value in request.getfixturevalue("s3").items():
        monkeypatch.setenv(name, value)
    return f"s3://test/{uuid.uuid4()}"


@pytest.fixture
def replica(tmp_path):
    return Store(tmp_path / "replica")


@pytest.fixture
def move(cli, url):
    return lambda verb, store, *words: cli(verb, url, "--store", store.path, "--json", *words)


def test_a_folder_without_hard_links_takes_each_version_once(store, replica, tmp_path, monkeypatch):
    def put_without_links(*arguments, real=obstore.put, mode=None, **options):
        if mode == "create":
            raise obstore.exceptions.GenericError("Operation not permitted (os error 1)")
        return real(*arguments, **options)

    monkeypatch.setattr(obstore, "put", put_without_links)
    put(store, "a", "one")
    url = str(tmp_path / "mount")
    assert push(store, url).version == 1
    assert not Remote(url).create(bundle.version_name(1), b"another push's")
    pull(replica, url)
    assert contents(replica) == contents(store)


def test_a_transfer_copies_only_what_is_not_there(store, replica, move):
    put(store, "a", "one", BIG, pin=True)
    assert move("push", store).json()["chunks_copied"] == 6
    pulled = move("pull", replica)
    assert pulled.json()["chunks_copied"] == 6
    assert "Pulling chunks: 6 of 6" in pulled.err
    assert list(replica.prompts()) == list(store.prompts())
    assert move("push", store).json()["version"] == 1

    put(store, "b", "two")
    for verb, each in (("push", store), ("pull", replica)):
        done = move(verb, each).json()
        assert (done["version"], done["chunks_copied"], done["chunks_skipped"]) == (2, 1, 6)
    assert texts(replica) == {"a": "one", "b": "two"}


def test_an_earlier_version_rolls_back(store, replica, move):
    put(store, "a", "one")
    move("push", store)
    put(store, "a", "edited")
    put(store, "b", "two")
    assert move("push", store).json()["replaced"] == ["a"]
    move("pull", replica)
    assert move("pull", replica, "--version", 1).json()["replaced"] == ["a"]
    assert texts(replica) == {"a": "one", "b": "two"}
    move("pull", replica, "--version", 1, "--prune")
    assert texts(replica) == {"a": "one"}
    assert move("pull", replica, "--version", 3).refused("no version 3", "1 to 2")
    store.remove(["a"])
    move("push", store, "--prune")
    move("pull", replica, "--prune")
    assert texts(replica) == {"b": "two"}


def test_pushes_at_once_lose_nothing(tmp_path, replica, url, move, monkeypatch):
    stores = [Store(tmp_path / name) for name in "wxyz"]
    for each in stores:
        put(each, each.path.name, "own")
        put(each, "shared", "same", engine(each.path.name))
    together, create = threading.Barrier(len(stores)), Remote.create

    def collide(remote, name, data):
        if name == bundle.version_name(1):
            together.wait(60)
        return create(remote, name, data)

    monkeypatch.setattr(Remote, "create", collide)
    with ThreadPoolExecutor(len(stores)) as pool:
        assert sorted(done.version for done in pool.map(push, stores, [url] * 4)) == [1, 2, 3, 4]
    move("pull", replica)
    expected = {name: ("own", {"a"}) for name in "wxyz"} | {"shared": ("same", set("wxyz"))}
    assert contents(replica) == expected


def kill_when(condition, *words):
    child = Popen([sys.executable, "-m", "prefixstore_cli", *map(str, words)], stderr=DEVNULL)
    while not condition():
        assert child.poll() is None
        time.sleep(0.002)
    child.kill()
    child.wait()


@pytest.mark.slow
def test_an_interrupted_transfer_shows_nothing_and_resumes(store, replica, url, move):
    put(store, "a", "one", engine(size=200 * 2**20 - 64))
    remote = Remote(url, create=True)
    kill_when(
        lambda: obstore.list(remote._store, "objects").collect(), "push", url, "--store", store.path
    )
    assert move("pull", replica).refused("Nothing has been pushed")
    assert 0 < move("push", store).json()["chunks_copied"] < 200

    def some_committed():
        with replica.read() as txn:
            return txn.keys(b"c/")

    kill_when(some_committed, "pull", url, "--store", replica.path)
    assert texts(replica) == {}
    assert 0 < move("pull", replica).json()["chunks_copied"] < 200
    assert texts(replica) == {"a": "one"}


@pytest.mark.parametrize("fault", ["flipped", "short", "long", "missing"])
@pytest.mark.parametrize("victim", ["chunk", "entry"])
def test_a_damaged_object_is_refused_and_a_push_repairs_it(
    store, replica, url, move, victim, fault
):
    put(store, "a", "new")
    put(replica, "a", "old")
    move("push", store)
    remote = Remote(url)
    with store.read() as txn:
        chunk = txn.keys(b"c/")[0][2:].decode()
    name = bundle.object_name(chunk if victim == "chunk" else remote.version(1).items[0].entry)
    data = bytes(remote.get(name, 2**20))
    if fault == "missing":
        obstore.delete(remote._store, name)
    else:
        remote.put(name, {"flipped": data[:-1] + b"?", "short": data[:9], "long": data * 2}[fault])
    assert move("pull", replica).refused("damaged", "push --repair")
    assert texts(replica) == {"a": "old"}
    move("push", store, "--repair")
    move("pull", replica)
    assert texts(replica) == {"a": "new"}


def test_a_bundles_settings_are_taken_only_on_request(store, replica, move):
    put(store, "a", "one", settings=Settings("their/model", ("--trust-remote-code",)))
    move("push", store)
    move("pull", replica)
    assert replica.settings() == Settings()
    move("pull", replica, "--trust-settings")
    assert replica.settings().vllm_args == ("--trust-remote-code",)


def forged_entries():
    prompt, binding, fingerprint, _ = made = made_up("p", "text", engine())
    (state,) = made.states()
    image = '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}'
    template = '{"messages": [{"role": "user"}], "chat_template_kwargs": {"chat_template": "x"}}'
    return {
        "control characters": bundle.BundleEntry(replace(prompt, name="\x1b[2J")),
        "media": bundle.BundleEntry(Prompt("p", image)),
        "a template": bundle.BundleEntry(Prompt("p", template)),
        "other fields": bundle.BundleEntry(Prompt("p", '{"prompt": "x", "model": "y"}')),
        "other tokens": bundle.BundleEntry(
            prompt, binding, fingerprint, (replace(state, tokens=b"abcd"),)
        ),
        "another engine": bundle.BundleEntry(prompt, binding, engine("b"), (state,)),
        "a path": bundle.BundleEntry(
            prompt, replace(binding, states=("../x",)), fingerprint, (state,)
        ),
    }


@pytest.mark.parametrize("forgery", forged_entries())
def test_a_forged_entry_with_true_checksums_is_refused(tmp_path, replica, cli, forgery):
    remote = Remote(str(tmp_path / "bundle"), create=True)
    item, data = forged_entries()[forgery].encode()
    remote.put(bundle.object_name(item.entry), data)
    remote.put(
        bundle.version_name(1), bundle.encode_version(1, bundle.Version(1, 0, None, (item,)))
    )
    result = cli("pull", remote.url, "--store", replica.path)
    assert result.refused("Error")
    assert "\x1b" not in result.err
    assert not replica.path.exists()


def test_a_newer_bundle_and_a_strange_url_are_refused(tmp_path, replica, cli):
    remote = Remote(str(tmp_path / "bundle"), create=True)
    remote.put(bundle.version_name(1), bundle.encode_version(1, bundle.Version(2, 0, None, ())))
    assert cli("pull", remote.url, "--store", replica.path).refused("format 2", "Upgrade")
    assert cli("pull", "ftp://127.0.0.1/x", "--store", replica.path).refused("s3://", code=2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_store_and_neither_command_imports_torch(tmp_path):
    def peaks(states):
        source, url = Store(tmp_path / f"source{states}"), tmp_path / f"bundle{states}"
        for number in range(states):
            put(source, f"p{number}", f"text {number}", engine(size=20 * 2**20))
        watch = (
            "import runpy, sys, atexit; status = lambda: open('/proc/self/status').read();"
            "atexit.register(lambda: print(status().split('VmHWM:')[1].split()[0],"
            "'torch' in sys.modules, file=sys.stderr));"
            "sys.argv = sys.argv[3:]; runpy.run_module('prefixstore_cli', run_name='__main__')"
        )
        for verb, path in (("push", source.path), ("pull", tmp_path / f"replica{states}")):
            done = command(verb, url, "--store", path, before=[sys.executable, "-c", watch])
            kilobytes, torch = done.err.split()[-2:]
            assert (done.code, torch) == (0, "False")
            yield int(kilobytes)

    for small, large in zip(peaks(5), peaks(25), strict=True):
        assert large - small < 60_000  # for 400 MiB more


@pytest.mark.parametrize("stray", ["junk", "a copy", "forged"])
def test_a_stray_version_never_makes_push_report_one_that_pull_ignores(
    store, replica, tmp_path, cli, stray
):
    put(store, "a", "one")
    push(store, url := str(tmp_path / "bundle"))
    remote, last = Remote(url), bundle.MAX_VERSION
    copy, forged = (
        remote.get(bundle.version_name(1), 9999),
        bundle.encode_version(last, remote.version(1)),
    )
    data = {"junk": b"junk", "a copy": bytes(copy), "forged": forged}[stray]
    remote.put(bundle.version_name(last), data)
    put(store, "a", "two")
    pushed = cli("push", url, "--prune", "--json", "--store", store.path)
    if stray == "forged":
        assert pushed.refused("Delete the object versions/99999999")
        return
    pulled = cli("pull", url, "--json", "--store", replica.path)
    assert pushed.json()["version"] == pulled.json()["version"] == 2
    assert "Ignoring versions/99999999" in pulled.err
    assert texts(replica) == {"a": "two"}


def test_retries_are_spaced_out(monkeypatch, tmp_path, cli):
    """The endpoint is unavailable for its first two seconds, and then has an empty bucket."""

    class Starting(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(time.monotonic())
            self.send_response(200 if asked[-1] - asked[0] > 2 else 503)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult></ListBucketResult>")

    asked = []
    with HTTPServer(("127.0.0.1", 0), Starting) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        for name, value in credentials(f"http://127.0.0.1:{endpoint.server_port}").items():
            monkeypatch.setenv(name, value)
        result = cli("pull", "s3://test/x", "--store", tmp_path / "store")
        endpoint.shutdown()
    assert result.refused("Nothing has been pushed")
    assert len(asked) <= 4
