"""Following a bundle or a manifest."""

import json
import shlex
import subprocess

import obstore
import pytest

from prefixstore.client.building import service
from prefixstore.engine.eligibility import Adapter
from prefixstore.prompts.prompt import Prompt
from prefixstore.server.keeper import turns
from prefixstore.server.keeper.following import Follower
from prefixstore.store.bundles.pull import pull
from prefixstore.store.bundles.push import push
from prefixstore.store.locks import Lock
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from scripted import Scripted, bound, prompt, register
from stores import Notes, stopped_writer


@pytest.fixture
def publish(tmp_path):
    builder = Store(tmp_path / "builder")

    def run(*prompts, build=False):
        engine = service.OnRunningEngine(Scripted(builder).engine)
        extra = set(builder.names()) - {each.name for each in prompts}
        service.register(
            builder, prompts, Settings("evil"), engine if build else None, remove=[*extra]
        )
        push(builder, run.url, prune=True)

    run.url, run.store = str(tmp_path / "bundle"), builder
    return run


class Following:
    def __init__(self, store, source, **options):
        self.frontend, self.notes = Scripted(store, follow=str(source), **options), Notes()
        self.follower = Follower(Store(store.path, self.notes, 0.2), self.frontend.engine)

    def poll(self):
        """Whether the store is then up with the source."""
        self.follower.look_if_due()
        while self.follower.has_work:
            assert not self.follower.figures.is_up
            self.follower.build_some()
        return self.follower.figures.is_up

    def said(self, phrase):
        return sum(phrase in note for note in self.notes)


def follow(store, source, **options):
    following = Following(store, source, **options)
    return following.poll, following.frontend


def tokens(store):
    return {each.name: each.request()["prompt_token_ids"] for each in store.prompts()}


def test_states_that_fit_are_taken_and_the_rest_are_built(store, publish):
    publish(prompt("a", 1, 2), build=True)
    publish(prompt("a", 1, 2), prompt("b", 3, 4))
    poll, frontend = follow(store, publish.url)
    poll()
    assert frontend.waves == [[[3, 4]]]
    assert bound(store)["a"] == bound(publish.store)["a"]
    assert store.settings().model == ""


def test_a_state_of_token_ids_is_taken_under_any_chat_template(store, publish, monkeypatch):
    publish(prompt("a", 1, 2), build=True)
    monkeypatch.setattr(Scripted, "render", lambda self, body: [2])
    poll, frontend = follow(store, publish.url)
    assert poll()
    assert (frontend.waves, frontend.cached([1, 2])) == ([], 2)


def test_a_quiet_poll_is_one_request(store, publish, monkeypatch):
    publish(*(prompt(f"p{n}", n, 2) for n in range(9)))
    poll, _ = follow(store, publish.url)
    poll()
    calls = []
    for name in ("list", "get", "head"):
        real = getattr(obstore, name)
        monkeypatch.setattr(
            obstore, name, lambda *a, real=real, **k: calls.append(1) or real(*a, **k)
        )
    poll()
    assert len(calls) == 1


def test_removals_touch_only_what_came_from_the_source_even_after_a_restart(store, publish):
    register(store, [prompt("own", 1, 1), prompt("same", 2, 2)])
    publish(prompt("pulled", 5, 5))
    pull(store, publish.url + "/")
    publish(
        prompt("same", 2, 2), prompt("given", 3, 3), prompt("edited", 4, 4), prompt("pulled", 5, 5)
    )
    follow(store, publish.url)[0]()
    register(store, [prompt("edited", 9, 9)])
    publish()
    follow(store, publish.url)[0]()
    assert store.names() == ["edited", "own", "same"]


def test_a_prompt_switches_over_only_when_its_state_is_ready(store, publish):
    publish(prompt("a", 1, 2), prompt("b", 1, 3))
    failing = [[7, 7]]
    poll, _ = follow(store, publish.url, during=lambda tokens: "No." * (tokens in failing))
    assert poll()
    publish(prompt("a", 7, 7), prompt("b", 8, 8))
    assert not poll()
    assert (tokens(store), list(bound(store))) == ({"a": [1, 2], "b": [8, 8]}, ["a", "b"])
    failing.clear()
    poll()
    assert tokens(store)["a"] == [7, 7]


def test_a_half_written_bundle_changes_nothing_until_it_is_whole(store, publish, tmp_path):
    publish(prompt("a", 1, 2))
    poll, _ = follow(store, publish.url)
    poll()
    old = set(tmp_path.glob("bundle/objects/*"))
    publish(prompt("b", 3, 4), build=True)
    for late in set(tmp_path.glob("bundle/objects/*")) - old:
        data = late.read_bytes()
        late.write_bytes(data[:-1])
        assert not poll()
        assert list(bound(store)) == ["a"]
        late.write_bytes(data)
    poll()
    assert list(bound(store)) == ["b"]


def test_a_configmap_is_followed_through_its_links(store, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixstore.store.bundles.sources.SETTLE_SECONDS", 0)
    (mount := tmp_path / "mount").mkdir()

    def swap(version, ids, file="a.json"):
        (mount / version).mkdir()
        (mount / version / "m.toml").write_text(f'[[prompt]]\nfile = "{file}"')
        (mount / version / "a.json").write_text(json.dumps({"prompt_token_ids": ids}))
        (mount / "..new").symlink_to(version)
        (mount / "..new").replace(mount / "..data")

    for name in ("m.toml", "a.json"):
        (mount / name).symlink_to(f"..data/{name}")
    poll, _ = follow(store, mount / "m.toml")
    for number in (1, 2):
        swap(f"..{number}", [number, 5])
        poll()
        assert tokens(store) == {"a": [number, 5]}
    (tmp_path / "secret.txt").write_text("x")
    swap("..3", [3, 5], "../secret.txt")
    assert not poll()
    assert tokens(store) == {"a": [2, 5]}


def test_a_local_change_to_a_followed_name_is_put_right(store, publish):
    publish(prompt("a", 1, 2), prompt("b", 3, 4), prompt("c", 5, 6))
    poll, _ = follow(store, publish.url)
    assert poll()
    wanted = list(store.prompts())
    store.remove(["a"])
    register(store, [prompt("b", 9, 9), prompt("c", 5, 6, common=True)])
    assert poll()
    assert list(store.prompts()) == wanted
    publish()
    assert poll()
    assert store.names() == []


def test_a_removal_and_a_dropped_common_wait_for_no_build(store, publish):
    publish(
        prompt("gone", 1, 2), prompt("shared", 3, 4, common=True), prompt("x", 1, 3, adapter="x")
    )
    following = Following(store, publish.url)
    engine = following.frontend
    engine.adapter_states = {"x": "d" * 64}
    assert following.poll()
    assert (engine.cached([1, 2]), engine.cached([3, 4], "tenant")) == (2, 2)

    engine.adapter_states = {"x": Adapter.IN_DOUBT}
    many = [prompt(f"new{n}", 7, n) for n in range(70)]
    publish(prompt("shared", 3, 10**6), prompt("x", 1, 4, adapter="x"), *many)
    following.follower.look_if_due()
    assert (engine.cached([1, 2]), engine.cached([3, 4], "tenant")) == (0, 0)
    assert not following.poll()
    assert (engine.cached([3, 4]), engine.cached([7, 69])) == (2, 2)


def test_each_failure_is_logged_once_even_while_another_lasts(store, publish, tmp_path):
    publish(prompt("first", 10**6))
    following = Following(store, publish.url)
    assert not any(following.poll() for _ in range(3))
    publish(prompt("first", 10**6), prompt("second", 1, 10**6))
    assert not any(following.poll() for _ in range(3))
    (tmp_path / "bundle/versions/00000003").write_text("junk")
    assert not any(following.poll() for _ in range(3))
    assert [following.said(each) for each in ("'first'", "'second'", "serves on")] == [1, 1, 1]
    assert following.follower.figures.failures == 9


def test_a_stopped_neighbour_holds_up_no_follower_for_good(store, publish, monkeypatch):
    monkeypatch.setattr(turns, "MAX_WAIT_SECONDS", 0.1)
    publish(prompt("a", 1, 2))
    following = Following(store, publish.url)
    with Lock(store.folder.subfolder("run")) as neighbours_turn:
        assert neighbours_turn.attempt(exclusive=True)
        assert following.poll()
    publish(prompt("b", 3, 4))
    with stopped_writer(store, committing=False) as writer:
        assert not following.poll()
        assert following.said(f"locked by process {writer.pid}")
    assert following.poll()
    assert store.names() == ["b"]


def test_a_manifest_removes_every_prompt_only_if_it_says_so(store, tmp_path, monkeypatch, cli):
    monkeypatch.setattr("prefixstore.store.bundles.sources.SETTLE_SECONDS", 0)
    (tmp_path / "a.json").write_text('{"prompt_token_ids": [1, 2]}')
    (manifest := tmp_path / "m.toml").write_text('# Ours\n[[prompt]]\nfile = "a.json"')
    following = Following(store, manifest)
    assert following.poll()
    for cut_off in ("# Ours\n", "learn = true\n"):
        manifest.write_text(cut_off)
        assert not following.poll()
        applied = cli("apply", manifest, "--no-build", "--prune", "--store", store.path)
        assert applied.refused("prompt = []")
        assert store.names() == ["a"]
    assert following.said("prompt = []") == 1
    manifest.write_text("prompt = []")
    assert following.poll()
    assert store.names() == []


def test_media_gets_into_no_store_and_an_earlier_releases_spoils_no_push(store, tmp_path, cli):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    body = {"messages": [[{"role": "user", "content": [image]}]]}
    (file := tmp_path / "nested.json").write_text(json.dumps(body))
    assert cli("register", file, "--no-build", "--store", store.path).refused("not plain text")
    with store.write() as txn:
        txn.put_prompt(Prompt("nested", json.dumps({"messages": body["messages"][0]})))
        txn.put_prompt(prompt("good", 1, 2))
    pushed = cli("push", tmp_path / "bundle", "--json", "--store", store.path)
    assert (pushed.json()["prompts"], "'nested'" in pushed.err) == (1, True)


def test_config_adds_prefixstore_first_beside_another_connector(cli, store):
    other = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    words = cli("config", "--args", "--store", store.path).out.strip()
    assert words.split() == shlex.split(words)
    for _ in range(2):
        words = shlex.split(cli("config", "--args", "--beside", json.dumps(other)).out)
        other = json.loads(words[1])
        names = [each["kv_connector"] for each in other["kv_connector_extra_config"]["connectors"]]
        assert names == ["PrefixStoreConnector", "NixlConnector"]
    assert cli("config", "--beside", "NixlConnector").refused("JSON", code=2)


def test_quoted_arguments_survive_a_launchers_eval(cli):
    other = {"kv_connector": "X", "kv_connector_extra_config": {"a": ["it's $HOME", "b c"]}}
    words = ["config", "--args", "--json", "--beside", json.dumps(other)]
    script = r"""eval "printf '%s\n' $@" """
    line = ["bash", "-c", script, "launcher", *cli(*words, "--quoted").json()]
    received = subprocess.run(line, capture_output=True, text=True).stdout.splitlines()
    assert received == cli(*words).json()
