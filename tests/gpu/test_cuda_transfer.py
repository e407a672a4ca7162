"""The copy path on a real GPU. Needs no vLLM."""

import pytest
import torch

from copies import ORDERS, check_copier
from prefixstore.protocol.orders import Capture, Fetch, Orders, PageCopy, Slot
from prefixstore.protocol.spool import open_spool
from prefixstore.protocol.tickets import cold_salt
from prefixstore.store.pages import shard_bytes
from prefixstore.worker.copier import make_copier
from prefixstore.worker.layout import CacheLayout, Layer
from prefixstore.worker.loader import Loader
from prefixstore.worker.saver import Saver
from prefixstore.worker.tiers import Tiers
from stores import engine, made_up, put

pytestmark = pytest.mark.gpu
ENGINE = engine(size=3 * 2**20)
SIZE = shard_bytes(ENGINE.groups, 1)


@pytest.mark.parametrize("split", [1, 4])
@pytest.mark.parametrize("order", ORDERS)
def test_the_kernel_equals_plain_indexing(order, split):
    assert check_copier(make_copier, order, split, "cuda", tokens=40, channels=264).alignment == 16


def test_the_kernel_copies_unaligned_pages():
    assert check_copier(make_copier, "LHBNC", 1, "cuda", tokens=3, channels=5).alignment == 1


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("fetched", [False, True])
def test_a_load_into_a_slot_waits_for_the_queued_copy_out_of_it(store, tier, fetched):
    cache = torch.zeros(3, 1, 1, SIZE, dtype=torch.uint8, device="cuda")
    tiers = Tiers(cache.device, 2 * SIZE, 2 * SIZE)
    copy, loader = make_copier(CacheLayout([[Layer(cache)]]), tiers), Loader(store, tiers, 0)
    expected = []
    for block, text in enumerate("ab", 1):
        put(store, text, text, ENGINE)
        made = made_up(text, text, ENGINE)
        expected += next(iter(made.contents.values()))
        revision = made.states()[0].revision
        if fetched:
            loader.start(Orders(fetch=[Fetch(revision, SIZE)]))
            loader.finished(None)
        loader.start(Orders(load=[Slot(tier, 0, SIZE, revision)]))
        assert [each.error for each in loader.finished(None)] == [""]
        torch.cuda._sleep(10**9)  # a forward pass that is still running when the next load starts
        cache[block].zero_()  # as vLLM zeroes new blocks, on the same stream
        copy([PageCopy(tier, 0, 0, [block])])
    assert [bytes(page.cpu().numpy()) for page in cache[1:]] == expected
    loader.close()
    tiers.close()


@pytest.mark.parametrize(("staging", "waits"), [(4 * SIZE, False), (0, True)])
def test_a_capture_does_not_wait_for_the_device_unless_it_finds_no_pinned_room(
    store, monkeypatch, staging, waits
):
    monkeypatch.setattr("prefixstore.worker.saver.STAGING_BYTES", staging)
    cache = torch.randint(256, (3, 1, 1, SIZE), dtype=torch.uint8, device="cuda")
    store.folder.create()
    saver, salts = Saver(store.folder, CacheLayout([[Layer(cache)]]), 0), [cold_salt(), cold_salt()]
    assert len(saver._staging) == staging
    with open_spool(store.folder) as spool:
        torch.cuda._sleep(2 * 10**9)  # a forward pass that is still running
        for block, salt in enumerate(salts, 1):
            saver.start(Capture("request", salt, [(0, block)], spool.name), spool.name)
        assert torch.cuda.current_stream().query() == waits
        assert [each.error for each in saver.finished(None)] == ["", ""]
        saved = [b"".join(spool.chunks(salt, 0)) for salt in salts]
    assert saved == [bytes(page.cpu().numpy()) for page in cache[1:]]
    saver.close()
