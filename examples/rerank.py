"""Rank a few answers for each line of queries.txt, on a vLLM server that runs a reranker.

python examples/rerank.py [URL]

If the server has an API key, set VLLM_API_KEY.
"""

from classify import HERE, post

ANSWERS = [
    "You can cancel an order until it leaves the warehouse.",
    "Refunds reach your card within five working days.",
    "The tracking link is in the email that confirms your order.",
]

if __name__ == "__main__":
    queries = (HERE / "queries.txt").read_text().splitlines()
    replies = [post("/rerank", {"query": query, "documents": ANSWERS}) for query in queries]
    sent = sum(each["usage"]["total_tokens"] for each in replies)
    print(f"{len(replies)} queries, each with {len(ANSWERS)} answers, had {sent:,} prompt tokens.")
