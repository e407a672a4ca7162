"""Whether hits answer as cold requests do, with a control that shows that the check can fail.

The control asks the same queries behind the system prompt with its words in reverse order. That is
the answer that a hit would give if it were served another prompt's state.
"""

import secrets
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpu_servers import Body, cached_tokens
from gpu_task import Query, Task, chat

from prefixstore.client.diagnose.comparing import distance
from prefixstore.common.errors import PrefixStoreError

# In nats, as for `prefixstore verify --answers`.
TOLERANCE = 0.5
_CONTROL_QUERIES = 20
_LABEL_TOKENS = 24
_SCORED = {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}


@dataclass(frozen=True)
class Answer:
    cached: int
    text: str
    scores: dict[str, float]
    """The log-probabilities of the likeliest first tokens."""

    @classmethod
    def of(cls, response: Body) -> "Answer":
        (choice,) = response["choices"]
        top = choice["logprobs"]["content"][0]["top_logprobs"]
        scores = {each["token"]: each["logprob"] for each in top}
        return cls(cached_tokens(response), choice["message"]["content"] or "", scores)


@dataclass(frozen=True)
class Check:
    queries: Sequence[Query]
    hits: Sequence[Answer]
    colds: Sequence[Answer]
    controls: Sequence[Answer]
    """For the first few queries."""
    tolerance: float

    def problems(self) -> list[str]:
        found = []
        if missed := sum(not each.cached for each in self.hits):
            found.append(f"{missed} of {len(self.hits)} queries missed.")
        if rejected := self._rejected(self.hits):
            found.append(f"{rejected} of {len(self.hits)} hits disagree with their cold answers.")
        if not self._rejected(self.controls):
            found.append("The control passed too, so the check shows nothing on this model.")
        return found

    def summary(self) -> str:
        rows = [
            f"| Against cold answers | Queries | Same text | Median difference | Largest "
            f"| Over {self.tolerance:g} | Result |",
            "|---|---|---|---|---|---|---|",
            self._row("Hits", self.hits),
            self._row("Control: a wrong prompt, which must be rejected", self.controls),
        ]
        cached = [each.cached for each in self.hits]
        hits = (
            f"{sum(map(bool, cached))} of {len(cached)} queries hit. The first had {cached[0]} "
            f"cached tokens, and the fewest was {min(cached)}."
        )
        return "\n".join([hits, "", *rows])

    def accuracy(self, task: Task) -> str:
        hit, cold = (
            sum(
                task.label_in(answer.text) == query.label
                for answer, query in zip(answers, self.queries, strict=True)
            )
            for answers in (self.hits, self.colds)
        )
        count = len(self.queries)
        return (
            f"Accuracy: {hit / count:.1%} with hits ({hit} of {count}), "
            f"and {cold / count:.1%} without ({cold} of {count})."
        )

    def _distances(self, answers: Sequence[Answer]) -> list[float]:
        return [distance(a.scores, b.scores) for a, b in zip(answers, self.colds, strict=False)]

    def _rejected(self, answers: Sequence[Answer]) -> int:
        return sum(each > self.tolerance for each in self._distances(answers))

    def _row(self, name: str, answers: Sequence[Answer]) -> str:
        same = sum(a.text == b.text for a, b in zip(answers, self.colds, strict=False))
        distances, rejected = self._distances(answers), self._rejected(answers)
        return (
            f"| {name} | {len(answers)} | {same} | {statistics.median(distances):.2f} "
            f"| {max(distances):.2f} | {rejected} | {'rejected' if rejected else 'accepted'} |"
        )


def check_answers(
    ask: Callable[[Body], Body],
    system: str,
    queries: Sequence[Query],
    tolerance: float,
    whole_labels: bool,
) -> Check:
    """Without `whole_labels`, each answer is one token."""
    options = _SCORED | {"max_tokens": _LABEL_TOKENS if whole_labels else 1}

    def cold(prompt: str, query: Query) -> Answer:
        salt = {"cache_salt": secrets.token_hex(8)}
        answer = Answer.of(ask(chat(prompt, query.text) | options | salt))
        if answer.cached:
            raise PrefixStoreError("A request with a new cache_salt had cached tokens.")
        return answer

    hits = [Answer.of(ask(chat(system, query.text) | options)) for query in queries]
    colds = [cold(system, query) for query in queries]
    wrong = " ".join(reversed(system.split()))
    controls = [cold(wrong, query) for query in queries[:_CONTROL_QUERIES]]
    return Check(queries, hits, colds, controls, tolerance)
