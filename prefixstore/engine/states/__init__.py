"""Which stored states there are, which of them are in memory, and how they are copied."""
