"""A frontend that answers tickets as an engine's connector does, with made-up bytes."""

import json
import os

from prefixstore.building import service
from prefixstore.control import tickets
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import Settings, pack_tokens
from prefixstore.transfer.pages import shard_bytes
from stores import engine

FACTS = tickets.EngineFacts(engine(), max_model_len=100, step_tokens=64)


class Scripted:
    pools_every_token = False

    def __init__(self, store, during=lambda tokens: None):
        store.folder.create()
        self.folder, self.during, self.waves = store.folder, during, []

    def render(self, body):
        return [1]

    def adapters(self):
        return []

    def prefill(self, prefills):
        wave = []
        for tokens, salt, _ in prefills:
            shards, error = [], ""
            if tickets.take_ticket(self.folder, salt, pack_tokens(tokens)).capture:
                wave.append(tokens)
                error = self.during(tokens) or ""
                size = shard_bytes(FACTS.fingerprint.groups, len(tokens))
                shards = [tickets.Saved(shard=os.urandom(size))]
            tickets.deliver(self.folder, salt, tickets.Answer(FACTS, error=error), shards)
        self.waves += [wave] * bool(wave)


def prompt(name, *tokens):
    return Prompt(name, json.dumps({"prompt_token_ids": tokens}))


def register(store, prompts, frontend=None, **options):
    source = service.Running(frontend or Scripted(store))
    return [each.built for each in service.register(store, prompts, Settings(), source, **options)]


def bound(store):
    with store.read() as txn:
        return {b.name: txn.state(b.states[0]).revision for b in txn.bindings()}
