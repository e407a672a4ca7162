"""Real vLLM engines in the test process, and the oracle that hits are compared with."""

import itertools
import json
import logging
import math
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from miniatures import miniature
from prefixstore import PrefixStore
from prefixstore.common.versions import installed_vllm
from prefixstore.compat.chat_template import find_user_header
from prefixstore.protocol.tickets import cold_salt
from prefixstore.store.pages import pages
from prefixstore.store.records import pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from synthetic import MadeUp, commit

DEFAULTS = {
    "enforce_eager": True,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.05,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 2048,
    "disable_log_stats": False,
}
USUAL = object()
"""As an option's value, it leaves the choice to vLLM."""
# The most that bfloat16 rounding moves a miniature's log-probabilities when chunks or batches
# differ. A lost state must move them by more than FAULT.
ROUNDING = 0.35
FAULT = 0.7

# With AVX-512 BF16, stock vLLM's Gated DeltaNet kernel raises on a prompt of one token.
ONE_TOKEN_RAISES = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
# On 0.30, a cold prefill that pauses after one token starts from its block's leftovers.
SHORTEST = (
    2 if ONE_TOKEN_RAISES or (find_spec("vllm") and installed_vllm().startswith("0.30.")) else 1
)

_ids = itertools.count()


def vllm_is_before(minor):
    return not find_spec("vllm") or Version(installed_vllm()) < Version(f"0.{minor}")


def tokens(length, seed):
    return random.Random(f"{seed}").choices(range(100, 49000), k=length)


@dataclass
class Answer:
    cached: int
    tokens: list
    logprobs: list

    @classmethod
    def of(cls, output):
        (first, *_) = output.outputs
        steps = [{token: each.logprob for token, each in step.items()} for step in first.logprobs]
        return cls(output.num_cached_tokens, list(first.token_ids), steps)

    def same(self, other):
        """Bit for bit."""
        return (self.tokens, self.logprobs) == (other.tokens, other.logprobs)

    def distance(self, other):
        """The largest log-probability difference, up to the first token that differs."""
        worst = 0.0
        steps = (*self.logprobs, *other.logprobs)
        assert not any(math.isnan(p) for step in steps for p in step.values())
        for step, (ours, theirs) in enumerate(zip(self.logprobs, other.logprobs, strict=True)):
            for a, b in ((ours, theirs), (theirs, ours)):
                floor = min(b.values())
                worst = max(worst, *(p - b.get(token, floor) for token, p in a.items()))
            if self.tokens[step] != other.tokens[step]:
                break
        return worst


def sampling(**options):
    from vllm import SamplingParams

    usual = {"max_tokens": 3, "temperature": 0, "logprobs": 10, "ignore_eos": True}
    return SamplingParams(**usual | options)


def _reset_process():
    """vLLM keeps its connector and process groups in globals, so engines must take turns."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

    ensure_kv_transfer_shutdown()
    cleanup_dist_env_and_memory()


class Engine:
    def __init__(
        self, model, store=None, connector=None, wrap=None, learn=False, untested="prove", **options
    ):
        """With no `store` this is stock vLLM."""
        from vllm import LLM
        from vllm.model_executor.models import registry

        # vLLM would import itself again for each new architecture, which takes half a minute.
        registry._run_in_subprocess = lambda inspect: inspect()
        if store is not None:
            self.api, self.store = PrefixStore(store), Store(store)
            config = self.api.config(**{"load_timeout": 60} | (connector or {}), learn=learn)
            config["kv_connector_extra_config"]["untested_vllm"] = untested
            options["kv_transfer_config"] = wrap(config) if wrap else config
        folder = model if "/" in str(model) else miniature(model)
        try:
            given = {key: each for key, each in (DEFAULTS | options).items() if each is not USUAL}
            self.llm = LLM(str(folder), **given)
        except BaseException:
            _reset_process()
            raise
        self.steps = self.llm.llm_engine
        self.scheduler = self.steps.engine_core.engine_core.scheduler

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.steps.engine_core.shutdown()
        del self.llm, self.steps, self.scheduler
        _reset_process()

    @property
    def worker(self):
        return self.steps.engine_core.engine_core.model_executor.driver_worker.worker

    @property
    def block(self):
        return self.steps.vllm_config.cache_config.block_size

    def register(self, name, prefix, **flags):
        (result,) = self.api.register(self.llm, {"prompt_token_ids": prefix}, name=name, **flags)
        return result.prompt.tokens

    def clear(self):
        self.api.remove(*(prompt.name for prompt in self.api.prompts()))
        self.forget()

    def forget(self):
        """Empty vLLM's own cache, so that any hit is ours."""
        assert self.llm.reset_prefix_cache()

    def ask_all(self, prompts, lora=None, **options):
        inputs = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
        outputs = self.llm.generate(inputs, sampling(**options), lora_request=lora, use_tqdm=False)
        return [Answer.of(output) for output in outputs]

    def ask(self, prompt, **options):
        return self.ask_all([prompt], **options)[0]

    def submit(self, prompt, salt=None, lora=None, **options):
        """Queue a request for manual stepping, and return its id."""
        name = f"request-{next(_ids)}"
        inputs = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
        inputs = inputs | ({"cache_salt": salt} if salt else {})
        self.steps.add_request(name, inputs, sampling(**options), lora_request=lora)
        return name

    def step(self):
        return {o.request_id: Answer.of(o) for o in self.steps.step() if o.finished}

    def finish(self):
        answers = {}
        while self.steps.has_unfinished_requests():
            answers |= self.step()
        return answers

    def cold(self, prompt, split=0, salt=None, as_built=False, **options):
        """The oracle: a prefill from nothing, which pauses after `split` tokens.

        Where vLLM keeps states from inside a pass, a build runs past a block's end, and a prefill
        that is to pause would stop there. `as_built` has it run on too.
        """
        name = self.submit(prompt, salt=salt or cold_salt(), **options)
        scheduler = self.scheduler
        (request,) = (r for key, r in scheduler.requests.items() if key.startswith(name))
        budget, stops = scheduler.max_num_scheduled_tokens, scheduler.need_mamba_block_aligned_split
        scheduler.scheduler_config.enable_chunked_prefill = True  # off for MLA on CPU
        if as_built and getattr(scheduler, "mamba_prefill_checkpoint_alignment", None):
            scheduler.need_mamba_block_aligned_split = False
        try:
            while request.num_computed_tokens < split:
                left = split - request.num_computed_tokens
                scheduler.max_num_scheduled_tokens = min(budget, left)
                self.steps.step()
        finally:
            scheduler.max_num_scheduled_tokens = budget
            scheduler.need_mamba_block_aligned_split = stops
        answer = self.finish()[name]
        assert answer.cached == 0
        return answer

    def assert_exact_hit(self, prompt, length, **options):
        hit = self.ask(prompt, **options)
        assert hit.cached == length
        assert hit.same(self.cold(prompt, length, as_built=True, **options))
        return hit

    @property
    def learner(self):
        ours = getattr(self.scheduler.connector, "_connectors", [self.scheduler.connector])[0]
        return ours.scheduler_half.parts.learner

    def learn(self, prefix, salt=None):
        """Send new continuations until the prefix is learned, and return its state. It must end
        on a multiple of 16 tokens, or where a user's turn begins."""
        for _ in range(10):
            self.submit([*prefix, 100 + next(_ids) % 9000], salt, max_tokens=1)
            self.finish()
            if (state := self.learned(prefix, salt)) is not None:
                return state
        raise AssertionError("It was not learned.")

    def chat_prefix(self, length, seed):
        """So many tokens, which end where a user's turn begins."""
        header = find_user_header(self.steps.vllm_config.model_config)
        assert header
        return tokens(length - len(header), seed) + header

    def learned(self, prefix, salt=None):
        wanted, states = (pack_tokens(prefix), salt or ""), self.learner.states.by_id.values()
        return next((s for s in states if (s.entry.tokens, s.scope.key[0]) == wanted), None)

    def zero_learned(self, state):
        """The negative control, in every tier that has a copy."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        for slots in self.learner.states._residency._slots.values():
            if slot := slots.get(state.entry.revision):
                get_kv_transfer_group()._worker_half._tiers.memory(slot).zero_()

    def blocks_in_use(self):
        for _ in range(3):  # requests that ended are freed in the next step that is not in flight
            self.steps.step()
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def metric(self, name, label):
        """Our Prometheus series of this name, by one label."""
        found = Counter()
        for metric in self.llm.get_metrics():
            if metric.name == f"vllm:prefixstore_{name}":
                found[metric.labels[label]] += metric.value
        return found

    @contextmanager
    def missing(self, reason, times=1):
        """Asserts that the block counts exactly these misses."""
        before = self.metric("misses", "reason")
        yield
        assert self.metric("misses", "reason") - before == {reason: times}

    @contextmanager
    def zeroed(self, name, kind):
        with zeroed(self.store, name, kind):
            yield


def stored(store, name):
    """A prompt, its only binding, its fingerprint, and its first state's tokens and shards."""
    with store.read() as txn:
        (binding,) = txn.bindings(name)
        state = txn.state(binding.states[0])
        shards = [b"".join(bytes(txn.chunk(r)) for r in shard.refs()) for shard in state.shards]
        return (
            txn.prompt(name),
            binding,
            txn.fingerprints()[state.fingerprint],
            state.tokens,
            shards,
        )


def make_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    weights = {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{part}.weight": torch.randn(
            shape
        )
        / 5
        for layer in range(4)
        for part, shape in (("A", (8, 128)), ("B", (128, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def flip_state(store, name):
    data = bytearray(store.folder.data.read_bytes())
    data[data.index(stored(store, name)[-1][0][:4096]) + 100] ^= 1
    store.folder.data.write_bytes(data)


@contextmanager
def zeroed(store, name, kind):
    """The negative control: the stored state, with valid checksums, loses one kind of page.

    `kind` may also be the number of one group.
    """
    prompt, binding, fingerprint, packed, shards = stored(store, name)
    spoilt = [bytearray(shard) for shard in shards]
    for page in pages(fingerprint.groups, len(unpack_tokens(packed))):
        group = fingerprint.groups[page.group]
        for shard in spoilt if kind in (group.kind, page.group) else ():
            shard[page.offset : page.offset + group.page_bytes] = bytes(group.page_bytes)
    assert spoilt != shards

    commit(store, [MadeUp(prompt, binding, fingerprint, {packed: spoilt})])
    yield
    commit(store, [MadeUp(prompt, binding, fingerprint, {packed: shards})])


@contextmanager
def connector_log():
    """Through a filter, because vLLM drops handlers when it sets up its logging."""

    def note(record):
        lines.append(record.getMessage())
        return True

    lines, logger = [], logging.getLogger("vllm.prefixstore")
    logger.addFilter(note)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeFilter(note)
